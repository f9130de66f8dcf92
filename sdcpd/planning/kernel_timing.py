"""Times the passes of a generated model on our kernels and on llama.cpp's.

It is a whole model because llama.cpp reaches its own speed only on weights that it has loaded and
repacked. Each run is a process, since attaching our kernels cannot be undone.
"""

import logging
import math
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import msgspec
import numpy as np
from gguf import GGUFWriter

from sdcpd.engine.kernels.choice import attach_kernels
from sdcpd.engine.kernels.native import Type, random_weights
from sdcpd.engine.llama import LlamaModel
from sdcpd.engine.model import Chunk
from sdcpd.planning.hardware import keep_to_performance_cores
from sdcpd.planning.worker_plan import worker_environment

log = logging.getLogger(__name__)

# Decoding, verifying a draft, and reading a prompt.
PASS_ROWS = (1, 4, 64)
PROMPT_PASSES, SHORT_PASSES = 4, 12
HEAD_SIZE = 64

Milliseconds = Annotated[float, msgspec.Meta(gt=0)]
# The quickest pass seen for each of PASS_ROWS.
PassTimes = tuple[Milliseconds, Milliseconds, Milliseconds]


class Timings(msgspec.Struct, frozen=True):
    """None stands for kernels whose run crashed, failed its self-check or took too long."""

    ours: PassTimes | None
    theirs: PassTimes | None

    @property
    def favour_ours(self) -> bool:
        """By the geometric mean, so that each size of pass counts alike."""
        if self.ours is None or self.theirs is None:
            return self.theirs is None
        return math.prod(self.ours) <= math.prod(self.theirs)


@dataclass(frozen=True)
class Trial:
    """These sizes make 85 MB of weights, which is more than a small machine's caches hold."""

    hidden: int = 2048
    layers: int = 4
    rounds: int = 2
    # All the runs together must fit in the 90 s that systemd gives a start.
    run_limit_s: float = 18

    def time_both(self, variant: str, threads: int) -> Timings:
        """The two take turns, so that a passing load does not decide."""
        runs: dict[str, list[PassTimes]] = {variant: [], "off": []}
        with tempfile.TemporaryDirectory(prefix="sdcpd-timing-") as folder:
            model = Path(folder, "model.gguf")
            self._write_model(model)
            for setting in self.rounds * list(runs):
                if times := self._run(model, setting, threads):
                    runs[setting].append(times)
        return Timings(*map(_quickest, runs.values()))

    def _run(self, model: Path, setting: str, threads: int) -> PassTimes | None:
        command = [sys.executable, "-P", "-m", __name__, str(model), setting, str(threads)]
        try:
            done = subprocess.run(
                command, env=worker_environment(), capture_output=True, timeout=self.run_limit_s
            )
        except subprocess.TimeoutExpired:
            log.warning("Timing kernels = %s took more than %d s.", setting, self.run_limit_s)
            return None
        if done.returncode:
            last_line = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
            log.warning(
                "Timing kernels = %s ended with %d: %s", setting, done.returncode, last_line
            )
            return None
        times: PassTimes = msgspec.json.decode(done.stdout, type=PassTimes)
        return times

    def _write_model(self, path: Path) -> None:
        """A Llama whose layers are in the two commonest types in turn."""
        hidden, random = self.hidden, np.random.default_rng(0)
        writer = GGUFWriter(path, "llama")
        writer.add_block_count(self.layers)
        writer.add_context_length(2048)
        writer.add_embedding_length(hidden)
        writer.add_feed_forward_length(2 * hidden)
        writer.add_head_count(hidden // HEAD_SIZE)
        writer.add_head_count_kv(hidden // HEAD_SIZE // 4)
        writer.add_layer_norm_rms_eps(1e-5)
        writer.add_tokenizer_model("no_vocab")
        writer.add_vocab_size(2 * hidden)

        def add(name: str, kind: Type, num_outputs: int, num_inputs: int = hidden) -> None:
            weights = random_weights(kind, num_outputs, num_inputs, random)
            writer.add_tensor(f"{name}.weight", weights, raw_dtype=kind)

        add("token_embd", Type.Q6_K, 2 * hidden)
        writer.add_tensor("output_norm.weight", np.ones(hidden, np.float32))
        outputs = {"attn_q": hidden, "attn_k": hidden // 4, "attn_v": hidden // 4}
        outputs |= {"attn_output": hidden, "ffn_gate": 2 * hidden, "ffn_up": 2 * hidden}
        for layer in range(self.layers):
            kind = (Type.Q4_0, Type.Q4_K)[layer % 2]
            for name, num_outputs in outputs.items():
                add(f"blk.{layer}.{name}", kind, num_outputs)
            add(f"blk.{layer}.ffn_down", kind, hidden, 2 * hidden)
            # Small gains keep the activations of random weights within float16.
            for name in ("attn_norm", "ffn_norm"):
                writer.add_tensor(f"blk.{layer}.{name}.weight", np.full(hidden, 0.02, np.float32))
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()


def _quickest(runs: list[PassTimes]) -> PassTimes | None:
    if not runs:
        return None
    decoding, verifying, reading = map(min, zip(*runs, strict=True))
    return decoding, verifying, reading


def _time_passes(path: Path, setting: str, threads: int) -> PassTimes:
    keep_to_performance_cores(threads)
    kernels = attach_kernels(setting)
    if setting != "off" and not kernels.ours:
        raise SystemExit(kernels.reason)
    *short, long = PASS_ROWS
    context = PROMPT_PASSES * long
    model = LlamaModel(path, kernels, context + long, 1, threads)

    def pass_ms(start: int, rows: int, num_logits: int) -> float:
        model.truncate(0, start)
        started = time.perf_counter()
        model.forward([Chunk(0, start, list(range(rows)), num_logits)])
        return 1000 * (time.perf_counter() - started)

    reading = min(pass_ms(start, long, 1) for start in range(0, context, long))
    decoding, verifying = (
        min(pass_ms(context, rows, rows) for _ in range(SHORT_PASSES)) for rows in short
    )
    return decoding, verifying, reading


if __name__ == "__main__":
    _, model_path, kernels_setting, num_threads = sys.argv
    measured = _time_passes(Path(model_path), kernels_setting, int(num_threads))
    sys.stdout.buffer.write(msgspec.json.encode(measured))

import contextlib
from pathlib import Path
from types import SimpleNamespace

from msgspec.structs import replace

from sdcpd.engine.kernels.choice import KernelPath
from sdcpd.engine.llama import LlamaModel
from sdcpd.engine.model import Chunk
from sdcpd.models.identity import identify
from sdcpd.planning.placement import ModelPlacement
from sdcpd.worker.fingerprint import kv_fingerprint
from tests.support.tiny_gguf import write_gguf

LLAMA_CPP = KernelPath(None, "ours are turned off")


def placed(folder, **options):
    file = identify(write_gguf(folder / "m.gguf", **options), "m", folder / "digests")
    return ModelPlacement(file, 0, "f16")


def test_with_long_rope_contexts_share_a_fingerprint_only_if_llama_cpp_gives_the_same_kv(tmp_path):
    def kv(context):
        llama = LlamaModel(Path(model.file.path), LLAMA_CPP, context, 1, 1)
        with contextlib.closing(llama):
            llama.forward([Chunk(0, 0, range(10, 30), 1)])
            return llama.save(0, 0, 20)

    model = placed(tmp_path, short_rope_context=300)
    # llama.cpp rounds 257 up to 512, which is beyond the limit.
    pairs = {(kv_fingerprint(model, LLAMA_CPP, n), kv(n)) for n in (100, 256, 257, 512, 1024)}
    assert len(pairs) == len(dict(pairs)) == len(set(dict(pairs).values())) == 2


def test_whatever_changes_kv_changes_the_fingerprint_and_a_plain_context_does_not(
    tmp_path, monkeypatch
):
    def ours(digest):
        return SimpleNamespace(may_repack=True, digest=digest, does_all_sums=True)

    model = placed(tmp_path)
    usual = kv_fingerprint(model, ours(b"1"), 256)
    assert kv_fingerprint(model, ours(b"1"), 2048) == usual
    others = [
        kv_fingerprint(model, ours(b"2"), 256),
        kv_fingerprint(model, LLAMA_CPP, 256),
        kv_fingerprint(placed(tmp_path, seed=1), ours(b"1"), 256),
        kv_fingerprint(replace(model, kv_type="q8_0"), ours(b"1"), 256),
        kv_fingerprint(replace(model, gpu_layers=3), ours(b"1"), 256),
        kv_fingerprint(replace(model, gpu_layers=3, cpu_expert_layers=(5,)), ours(b"1"), 256),
        kv_fingerprint(replace(model, window_only=True), ours(b"1"), 256),
    ]
    monkeypatch.setenv("LLAMA_ATTN_ROT_DISABLE", "1")
    others.append(kv_fingerprint(model, ours(b"1"), 256))
    assert len({usual, *others}) == 1 + len(others)

"""The real MiniLM models with what transformers makes of them, and small generated encoders."""

import asyncio
import contextlib
import functools
import json
from pathlib import Path

import numpy as np
from gguf import GGUFReader, GGUFValueType, GGUFWriter

from sdcpd.config.settings import Config, ModelSettings
from sdcpd.models.held_file import HeldFile
from sdcpd.models.spec import parse_spec
from sdcpd.models.store import ModelStore
from sdcpd.planning.encoder_plan import plan_encoder
from sdcpd.puller.pull import pull
from sdcpd.serve.encoders.deployment import EncoderDeployment
from sdcpd.tasks import first_of
from tests.support.real_models import KEPT_STORE
from tests.support.tiny_gguf import write_gguf

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"

_LINES = (Path(__file__).parents[1] / "data/minilm.jsonl").read_bytes().splitlines()
_HEAD, *_CASES = map(json.loads, _LINES)
QUERY = _HEAD["query"]
TEXTS = [case["text"] for case in _CASES]
SCORES = np.array([case["score"] for case in _CASES])
VECTORS = np.array([case["vector"] for case in _CASES]) / 10_000


@functools.cache
def real_file(repository):
    return pull(ModelStore(KEPT_STORE), parse_spec(f"{repository}:F16"))


def cosines(vectors, others):
    lengths = np.linalg.norm(vectors, axis=1) * np.linalg.norm(others, axis=1)
    return np.sum(np.multiply(vectors, others), axis=1) / lengths


def write_qwen3_encoder(path, pooling, template=None, change=None, **options):
    """A decoder that pools, as Qwen3-Embedding does. With a template it is like Qwen3-Reranker.

    `change` is given each tensor's name and values, and may alter those in place.
    `options` are those of `write_gguf`.
    """
    source = GGUFReader(write_gguf(path.with_suffix(".chat"), "qwen3", num_layers=1, **options))
    writer = GGUFWriter(path, "qwen3")
    writer.add_pooling_type(pooling)
    for name, field in source.fields.items():
        if not name.startswith(("GGUF.", "general.")):
            item_type = field.types[-1] if field.types[0] == GGUFValueType.ARRAY else None
            writer.add_key_value(name, field.contents(), field.types[0], item_type)
    writer.add_add_eos_token(True)
    for tensor in source.tensors:
        values = tensor.data.copy()
        if change:
            change(tensor.name, values)
        writer.add_tensor(tensor.name, values, raw_dtype=tensor.tensor_type)
    if template:
        writer.add_string("tokenizer.chat_template.rerank", template)
        writer.add_classifier_output_labels(["yes", "no"])
        head = np.random.default_rng(options.get("seed", 0)).standard_normal((2, 128), np.float32)
        writer.add_tensor("cls.output.weight", head / 10)
    return finish(writer, path)


def finish(writer, path):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def plan_for(file, context=0, kernels="auto"):
    entry = ModelSettings(model="m", name="mini", context=context)
    return plan_encoder(Config(threads=1, kernels=kernels), entry, file, 1 << 40)


@contextlib.asynccontextmanager
async def running(file):
    """Yields the model's EncoderDeployment, with its worker ready."""
    plan = await asyncio.to_thread(plan_for, file)
    with contextlib.closing(HeldFile(file)) as held:
        deployment = EncoderDeployment(plan, held.current)
        is_ready = asyncio.Event()
        task = asyncio.create_task(deployment.run(is_ready.set))
        try:
            await first_of(is_ready.wait(), asyncio.wait([task]))
            if task.done():
                task.result()
            yield deployment
        finally:
            await deployment.stop()
            await task

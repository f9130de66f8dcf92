"""An encoder with damaged weights gives an error that says so, and never a vector or a score."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from gguf import PoolingType
from msgspec.structs import replace

from sdcpd.api.dialects.openai.embeddings import shortened
from sdcpd.api_errors import ApiError
from sdcpd.encoder.service import EncoderService
from sdcpd.errors import UserError
from sdcpd.models.identity import identify
from sdcpd.processes.encoder_wire import Compute, TokenisedInput
from tests.support.daemon import Daemon
from tests.support.encoders import EMBEDDER, RERANKER, plan_for, real_file, write_qwen3_encoder
from tests.support.tiny_checkpoint import tokenizer_definition

RANKING = {"pooling": PoolingType.RANK, "template": "{query}: {document}"}
EMBEDDING = {"pooling": PoolingType.LAST}


def final_norm_of(value):
    def change(name, values):
        if name == "output_norm.weight":
            values[:] = value

    return change


def nan_for_z(name, values):
    """Damages the token Z alone. In Q8_0, bytes of 255 are NaN."""
    if name == "token_embd.weight":
        values[tokenizer_definition()["model"]["vocab"]["Z"]] = 255


def load(file, context=0):
    return EncoderService(plan_for(file, context, kernels="off"))


@pytest.mark.parametrize(
    ("kind", "value", "defect"),
    [
        (EMBEDDING, np.nan, "NaN or infinity"),
        (EMBEDDING, np.inf, "NaN or infinity"),
        (EMBEDDING, 0, "a vector of zeros"),
        (EMBEDDING, 1e-30, "a vector of zeros"),
        (EMBEDDING, 1e30, "a vector of infinite length"),
        (RANKING, np.nan, "NaN or infinity"),
        (RANKING, 0, "the same output for different texts"),
    ],
)
def test_the_first_pass_finds_damage_that_every_input_meets(tmp_path, kind, value, defect):
    path = write_qwen3_encoder(tmp_path / "model.gguf", **kind, change=final_norm_of(value))
    with pytest.raises(UserError, match=f"model.gguf gives {defect}. Its weights are probably"):
        load(identify(path, "m", tmp_path / "digests"))


@pytest.mark.slow
@pytest.mark.parametrize("repository", [EMBEDDER, RERANKER])
def test_a_real_model_is_refused_after_half_a_preallocated_download(tmp_path, repository):
    file = real_file(repository)
    copy = Path(shutil.copy(file.path, tmp_path))
    copy.chmod(0o600)
    with copy.open("r+b") as preallocated:
        preallocated.truncate(20 << 20)
        preallocated.truncate(file.file_bytes)
    with pytest.raises(UserError, match="weights are probably damaged"):
        load(replace(file, path=str(copy)))


@pytest.mark.parametrize("kind", [EMBEDDING, RANKING])
def test_a_context_too_short_to_tell_texts_apart_is_not_taken_for_damage(tmp_path, kind):
    path = write_qwen3_encoder(tmp_path / "model.gguf", **kind)
    service = load(identify(path, "m", tmp_path / "digests"), context=1)
    (reply,) = service.answer([Compute([TokenisedInput(np.int32(7).tobytes(), 0)])])
    assert reply.outputs and not reply.refusal


def test_a_vector_that_is_cut_down_to_its_zeros_is_refused():
    vectors = np.array([[0.6, 0, 0.8], [0, 0, 1]], np.float32)
    assert shortened(vectors[:1], 2).tolist() == [[1, 0]]
    with pytest.raises(ApiError, match="zeros for all of the first 2 dimensions"):
        shortened(vectors, 2)


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    folder = tmp_path_factory.mktemp("damaged")
    models = {
        "nan": EMBEDDING | {"change": nan_for_z},
        "ranker": RANKING | {"change": nan_for_z, "pre": ""},
        "zeros": EMBEDDING | {"change": final_norm_of(0)},
    }
    paths = [write_qwen3_encoder(folder / f"{name}.gguf", **how) for name, how in models.items()]
    tables = [f"[[models]]\nmodel = '{path}'" for path in paths]
    (config := folder / "sdcpd.toml").write_text("\n".join(tables))
    with Daemon(folder, None, flags=["--config", config], models_dir=folder / "store") as running:
        yield running


@pytest.mark.parametrize(
    ("path", "model", "body_for"),
    [
        ("/v1/embeddings", "nan", lambda text: {"input": ["a", text]}),
        ("/embedding", "nan", lambda text: {"content": text}),
        ("/api/embed", "nan", lambda text: {"input": text}),
        ("/api/embeddings", "nan", lambda text: {"prompt": text}),
        ("/v1/rerank", "ranker", lambda text: {"query": "a", "documents": ["b", text]}),
    ],
)
def test_damage_that_one_input_meets_fails_only_its_request(daemon, path, model, body_for):
    def post(text):
        with daemon.send(path, {"model": model} | body_for(text)) as response:
            return response.status, response.read().decode()

    status, reply = post("Z" * 200)
    assert status == 500 and f"{model} gave NaN or infinity" in reply and "weights" in reply
    assert post("x" * 100)[0] == 200


def test_a_model_whose_first_pass_fails_is_not_served(daemon):
    with daemon.send("/v1/embeddings", {"model": "zeros", "input": "a"}) as response:
        assert response.status == 422
        assert "a vector of zeros. Its weights" in json.load(response)["error"]["message"]


def test_llama_cpps_warning_of_degraded_output_reaches_the_log(daemon):
    daemon.send("/v1/rerank", {"model": "ranker", "query": "a", "documents": ["b"]}).close()
    assert "the output may suffer: missing pre-tokenizer" in daemon.log.read_text()


def test_num_ctx_above_a_models_training_cuts_at_that_length_as_on_ollama(daemon):
    body = {"model": "nan", "input": "x" * 3000, "options": {"num_ctx": 8192}}
    with daemon.send("/api/embed", body) as response:
        assert json.load(response)["prompt_eval_count"] == 2048

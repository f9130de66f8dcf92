"""Which projector goes with a model, among the names that such files have in the wild."""

import os
import re

import pytest
from gguf import GGUFWriter

from sdcpd.errors import ConfigurationError
from sdcpd.models.pairing import pair
from sdcpd.models.provenance import Provenance, write_provenance
from tests.support.encoders import finish


def model(path, name="", architecture="gemma3", width=2560):
    path.parent.mkdir(parents=True, exist_ok=True)
    writer = GGUFWriter(path, architecture)
    writer.add_embedding_length(width)
    if name:
        writer.add_name(name)
    return finish(writer, path)


def projector(path, name="", kind="gemma3", width=2560, sees=True):
    writer = GGUFWriter(path, "clip")
    writer.add_clip_has_vision_encoder(sees)
    writer.add_clip_projector_type(kind)
    writer.add_vision_projection_dim(width)
    writer.add_vision_patch_size(14)
    if name:
        writer.add_name(name)
    return finish(writer, path)


@pytest.mark.parametrize(
    ("file", "name"),
    [
        ("mmproj-F16.gguf", "Gemma 3 4b It"),
        ("mmproj-F16 (1).gguf", "Gemma-3-4B-It"),
        ("mmproj-model-f16.gguf", ""),
        ("mmproj-model-f16-4B.gguf", ""),
        ("mmproj-gemma-3-4b-it-Q8_0.gguf", "Checkpoint 1200"),
        ("gemma-3-4b-it.mmproj-f16.gguf", ""),
        ("Gemma-3-4B-it-mmproj-BF16.GGUF", ""),
        ("gemma-3-4b-it-Q4_K_M_mmproj.gguf", ""),
    ],
)
def test_a_models_own_projector_is_found_in_a_folder_of_downloads(tmp_path, file, name):
    own = model(tmp_path / "gemma-3-4b-it-UD-Q4_K_XL.gguf", "Gemma-3-4B-It")
    larger = model(tmp_path / "gemma-3-4b-it.Q8_0-00001-of-00002.gguf", "Gemma-3-4B-It")
    as_wide = model(tmp_path / "Qwen3-4B-Q4_K_M.gguf", "Qwen3 4B", "qwen3")
    narrower = model(tmp_path / "gemma-3-1b-it-Q4_0.gguf", "Gemma-3-1B-It", width=1152)
    (tmp_path / "unfinished.gguf").write_bytes(b"GGUF")
    path = projector(tmp_path / file, name)
    assert pair(own, "auto").path == pair(larger, "auto").path == path
    assert re.search("another family|named after gemma", pair(as_wide, "auto").why_none)
    assert "width 2560, but gemma-3-1b-it-Q4_0.gguf has 1152" in pair(narrower, "auto").why_none
    assert pair(own, "none").path is None


@pytest.mark.parametrize(
    ("file", "name", "has_owner", "reason"),
    [
        ("mmproj-SmolVLM-256M-f16.gguf", "", True, "named after SmolVLM-256M-Q8_0.gguf"),
        ("mmproj-SmolVLM-256M-f16.gguf", "", False, "seems to be for"),
        ("mmproj-F16.gguf", "SmolVLM 256M", True, "may as well belong to SmolVLM-256M-Q8_0.gguf"),
        ("mmproj-F16.gguf", "SmolVLM 256M", False, "seems to be for SmolVLM 256M"),
        ("mmproj-F16.gguf", "", True, "may as well belong to SmolVLM-256M-Q8_0.gguf"),
        ("mmproj-SmolLM2-135M-Vision-F16.gguf", "", False, "seems to be for"),
    ],
)
def test_another_models_projector_that_fits_is_passed_over(tmp_path, file, name, has_owner, reason):
    blind = model(tmp_path / "SmolLM2-135M-Q8_0.gguf", "SmolLM2 135M", "llama", 576)
    if has_owner:
        model(tmp_path / "SmolVLM-256M-Q8_0.gguf", "SmolVLM 256M", "llama", 576)
    path = projector(tmp_path / file, name, "idefics3", 576)
    pairing = pair(blind, "auto")
    assert pairing.path is None and reason in pairing.why_none
    assert pair(blind, str(path)).path == path


def test_a_fine_tuned_model_that_keeps_its_bases_name_gets_its_own_projector(tmp_path):
    tuned = model(tmp_path / "medic-Q4_0.gguf", "Base")
    bases = projector(tmp_path / "mmproj-base-F16.gguf", "Base")
    own = projector(tmp_path / "mmproj-medic-Q8_0.gguf", "Base")
    assert pair(tuned, "auto").path == own
    base = model(tmp_path / "base-Q4_0.gguf", "Base")
    assert pair(base, "auto").path == bases
    own.unlink()
    assert pair(tuned, "auto").path is None


@pytest.mark.parametrize("folder", ["me/Medic-GGUF", "models--me--Medic-GGUF/snapshots/0a1b", "Q4"])
def test_names_need_not_agree_in_a_models_own_folder(tmp_path, folder, monkeypatch):
    own = model(tmp_path / folder / "medic-Q4_0.gguf", "Medic")
    path = projector(own.with_name("mmproj-F16.gguf"), "Base")
    if folder == "Q4":
        assert pair(own, "auto").path is None
        write_provenance(own.parent, Provenance())
    assert pair(own, "auto").path == path
    monkeypatch.chdir(own.parent)
    assert pair(own.relative_to(own.parent), "auto").path == path
    projector(own.with_name("mmproj-BF16.gguf"), "Other")
    assert "different models" in pair(own, "auto").why_none


def test_a_family_that_has_borrowed_a_type_of_projector_gets_it_by_name(tmp_path):
    own = model(tmp_path / "sarashina-Q4_0.gguf", architecture="llama")
    path = projector(tmp_path / "mmproj-F16.gguf", kind="qwen2vl_merger")
    assert "another family" in pair(own, "auto").why_none
    assert pair(own, str(path)).path == path
    path = path.rename(tmp_path / "mmproj-sarashina-F16.gguf")
    assert pair(own, "auto").path == path


def test_the_best_whole_precision_is_taken(tmp_path):
    own = model(tmp_path / "ggml-model-Q4_0.gguf")
    model(tmp_path / "ggml-model-f16.gguf")
    paths = [
        projector(tmp_path / f"mmproj-{p}.gguf") for p in ("F16", "BF16", "F32", "Q8_0", "Q4_0")
    ]
    for path in paths:
        assert pair(own, "auto").path == path
        os.truncate(path, 40)
    assert "truncated" in pair(own, "auto").why_none


def test_a_named_projector_that_cannot_work_is_an_error_and_a_found_one_is_not(tmp_path):
    own = model(tmp_path / "a.gguf")
    cases = {
        projector(tmp_path / "mmproj-a-F16.gguf", width=3840): "for a model of width 3840",
        projector(tmp_path / "mmproj-a-F32.gguf", sees=False): "no encoder for images",
        projector(tmp_path / "mmproj-a-Q8_0.gguf", kind="gemma4v"): "another family",
        model(tmp_path / "mmproj-a-BF16.gguf"): "is not a projector",
    }
    found = pair(own, "auto")
    assert found.path is None and all(reason in found.why_none for reason in cases.values())
    for path, reason in (cases | {tmp_path / "absent.gguf": "No such file"}).items():
        with pytest.raises(ConfigurationError, match=f"`projector` cannot be used.*{reason}"):
            pair(own, str(path))

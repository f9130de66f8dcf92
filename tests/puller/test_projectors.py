"""A model that sees is pulled, converted, imported and removed together with its projector."""

import json
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
from gguf import GGMLQuantizationType
from msgspec.structs import replace

from sdcpd.engine.text.tokenizer import Tokenizer
from sdcpd.errors import UserError
from sdcpd.models.drafters import GENERAL_DRAFTER, stored_drafters
from sdcpd.models.gguf_header import read_header
from sdcpd.models.gguf_names import choose_projector
from sdcpd.models.spec import Folder, GgufFile
from sdcpd.models.stamps import stamps_of
from sdcpd.models.store import ModelStore
from sdcpd.processes.image_wire import Pixels
from sdcpd.puller.pull import pull
from tests.support.daemon import sdcpd, start_sdcpd, wait_for
from tests.support.pulls import files_of, is_stored, path_of
from tests.support.real_engine import attach, in_new_process
from tests.support.seeing_checkpoint import (
    PROCESSORS_TEMPLATE,
    VISION_FILE,
    plain_rows,
    write_seeing_checkpoint,
    write_text_checkpoint,
)


def converted(folder, quantisation):
    store = ModelStore(folder.with_name(f"{folder.name}-store"))
    pull(store, Folder(folder, quantisation))
    (stored,) = store.stored()
    return stored


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    return converted(write_seeing_checkpoint(tmp_path_factory.mktemp("pair") / "tiny"), "Q4_0")


@pytest.fixture
def repository(hub, pair):
    """The model's name sorts after its projector's in the store."""
    hub.repositories["own/sees"] = {
        "tiny-Q4_0.gguf": pair.parts[0].read_bytes(),
        "tiny.mmproj-f16.gguf": pair.projector.read_bytes(),
    }
    return hub.repositories["own/sees"]


def only_stored(hub):
    (stored,) = ModelStore(hub.settings["models_dir"]).stored()
    return stored


def encode(stored, rgb):
    from sdcpd.engine.projector import Projector

    projector = Projector(stored.projector, stored.parts[0], attach("off"), False, 1, None)
    return projector.open(Pixels(32, 32, rgb)).encode(0)


@pytest.mark.parametrize(("quantisation", "tolerance"), [("F16", 0.01), ("Q4_0", 0.1)])
def test_a_converted_projector_gives_the_originals_rows(tmp_path, quantisation, tolerance):
    folder = write_seeing_checkpoint(tmp_path / "tiny")
    pixels = np.random.default_rng(0).integers(0, 256, (32, 32, 3), np.uint8)
    rows = in_new_process(encode, converted(folder, quantisation), pixels.tobytes())
    np.testing.assert_allclose(rows, plain_rows(folder, pixels), atol=tolerance)


def test_a_quantised_models_projector_has_8_bits_where_its_rows_are_whole_blocks(pair):
    assert (pair.name, pair.projector.name) == ("tiny-Q4_0", "mmproj-tiny-Q8_0.gguf")
    kinds = {tensor.name: tensor.kind for tensor in read_header(pair.projector).tensors}
    assert (
        kinds["v.blk.0.ffn_up.weight"] == kinds["mm.model.fc.weight"] == GGMLQuantizationType.Q8_0
    )
    assert kinds["v.blk.0.ffn_down.weight"] == GGMLQuantizationType.F16


def test_the_language_model_converts_as_it_does_alone_but_for_the_processors_template(
    pair, tmp_path
):
    alone = converted(write_text_checkpoint(tmp_path / "alone"), "Q4_0")
    ours, expected = (
        stored.parts[0].read_bytes()[read_header(stored.parts[0]).data_start :]
        for stored in (pair, alone)
    )
    assert ours == expected and alone.projector is None
    assert Tokenizer(pair.parts[0]).chat_template == PROCESSORS_TEMPLATE


@pytest.mark.parametrize(
    ("changes", "removed", "message"),
    [
        ({}, VISION_FILE, "lack v.position_embd"),
        ({}, "preprocessor_config.json", "preprocessor_config.json cannot be read"),
        ({"markers": ["<fake_token_around_image>"]}, None, "<global-img>"),
        ({"hidden_act": "relu"}, None, "relu"),
        ({"image_size": 64}, None, "tiles of another size"),
        ({"patch_size": 0}, None, "misstate"),
        ({"num_hidden_layers": 1}, None, "layers.1.* not part of"),
    ],
)
def test_a_projector_that_cannot_be_converted_leaves_no_model(tmp_path, changes, removed, message):
    folder = write_seeing_checkpoint(tmp_path / "tiny", **changes)
    if removed:
        (folder / removed).unlink()
    with pytest.raises(UserError, match=message):
        converted(folder, "F16")
    assert not list(tmp_path.rglob("*.gguf"))


@pytest.mark.parametrize(
    ("name", "value"),
    [("do_image_splitting", False), ("do_normalize", False), ("rescale_factor", 1 / 127.5)],
)
def test_images_that_llama_cpp_would_prepare_otherwise_are_refused(tmp_path, name, value):
    settings = write_seeing_checkpoint(tmp_path / "tiny") / "preprocessor_config.json"
    settings.write_text(json.dumps(json.loads(settings.read_text()) | {name: value}))
    with pytest.raises(UserError, match=name):
        converted(settings.parent, "F16")


def test_safetensors_on_the_hub_give_both_files_and_a_lost_projector_again(hub, tmp_path):
    hub.repositories["own/raw"] = files_of(write_seeing_checkpoint(tmp_path / "raw"))
    projector = path_of(hub.pull("own/raw:Q8_0")).with_name("mmproj-raw-Q8_0.gguf")
    projector.unlink()
    assert "Converting the projector: 100%" in hub.pull("own/raw:Q8_0").stderr
    assert only_stored(hub).projector == projector
    assert "Converting" not in hub.pull("own/raw:Q8_0").stderr


def test_a_folder_is_converted_again_only_for_a_lost_projector(tmp_path):
    folder = write_seeing_checkpoint(tmp_path / "tiny")
    projector = converted(folder, "F16").projector
    stamps = stamps_of([projector])
    assert stamps_of([converted(folder, "F16").projector]) == stamps
    projector.unlink()
    assert converted(folder, "F16").projector == projector


@pytest.mark.parametrize("sees", [False, True])
def test_settings_for_images_count_as_a_change_only_for_a_model_that_sees(hub, tmp_path, sees):
    folder = (write_seeing_checkpoint if sees else write_text_checkpoint)(tmp_path / "raw")
    store = ModelStore(tmp_path / "local")
    hub.repositories["own/raw"] = files_of(folder)
    hub.pull("own/raw:F16")
    pull(store, Folder(folder, "F16"))
    (folder / "processor_config.json").write_text("{}")
    hub.repositories["own/raw"] = files_of(folder)
    assert ("Converting" in hub.pull("own/raw:F16").stderr) == sees
    assert (store.find(Folder(folder, "F16")) is None) == sees


def test_a_repositorys_projector_is_pulled_listed_and_removed_with_its_model(hub, repository):
    hub.repositories[GENERAL_DRAFTER.partition(":")[0]] = {"drafter-Q4_K_M.gguf": b"drafter"}
    path = path_of(hub.pull("own/sees"))
    assert hub.downloads == list(repository)
    stored = only_stored(hub)
    assert stored.parts == [path] and path.name == "tiny-Q4_0.gguf"
    assert stored.projector.read_bytes() == repository["tiny.mmproj-f16.gguf"]
    (listed,) = json.loads(sdcpd("models", "list", "--json", **hub.settings).stdout)
    assert listed["bytes"] == sum(map(len, repository.values()))
    ModelStore(hub.settings["models_dir"]).remove(listed["name"])
    assert not list(hub.settings["models_dir"].rglob("*.gguf"))


@pytest.mark.parametrize("has_provenance", [True, False])
def test_a_model_without_its_projector_gets_it_and_is_itself_untouched(
    hub, repository, has_provenance
):
    projector = repository.pop("tiny.mmproj-f16.gguf")
    path = path_of(hub.pull("own/sees"))
    stamps = stamps_of([path])
    if not has_provenance:
        path.with_name("provenance.json").unlink()
    repository["mmproj-F16.gguf"] = projector
    hub.pull("own/sees")
    assert hub.downloads == ["tiny-Q4_0.gguf", "mmproj-F16.gguf"]
    assert only_stored(hub).projector.read_bytes() == projector
    assert stamps_of([path]) == stamps


def test_a_projector_is_replaced_only_if_damaged_or_changed_and_only_by_a_whole_one(
    hub, repository
):
    hub.pull("own/sees")
    original = repository["mmproj-Q8_0.gguf"] = repository["tiny.mmproj-f16.gguf"]
    hub.pull("own/sees")
    assert len(hub.downloads) == 2
    only_stored(hub).projector.write_bytes(original[:-100])
    hub.pull("own/sees")
    repository["tiny.mmproj-f16.gguf"] = original[:-100]
    assert "is left out" in hub.pull("own/sees").stderr
    assert only_stored(hub).projector.read_bytes() == original
    del repository["tiny.mmproj-f16.gguf"]
    path = path_of(hub.pull("own/sees"))
    assert [each.name for each in path.parent.glob("*mmproj*")] == ["mmproj-Q8_0.gguf"]
    assert hub.downloads.count("tiny-Q4_0.gguf") == 1


def test_a_pull_that_is_killed_in_the_projector_lists_no_model_and_goes_on(
    hub, repository, tmp_path
):
    # huggingface_hub writes 10 MiB at a time, so the first half must hold that much.
    repository["tiny.mmproj-f16.gguf"] += random.Random(0).randbytes(22 << 20)
    downloads = tmp_path / "store/v1/own/sees/.Q4_0.downloads"
    downloads.mkdir(parents=True)
    (downloads / "tiny-Q4_0.gguf").write_bytes(repository["tiny-Q4_0.gguf"])
    fetched = downloads / "tiny.mmproj-f16.gguf"
    hub.may_finish.clear()
    pulling = start_sdcpd("pull", "own/sees", log=tmp_path / "log", **hub.settings)
    try:
        wait_for(lambda: fetched.exists() and fetched.stat().st_size == 10 << 20)
    finally:
        pulling.kill()
        pulling.wait()
    assert not is_stored(tmp_path, "own/sees")
    hub.may_finish.set()
    assert "Downloading tiny.mmproj-f16.gguf: 100%" in hub.pull("own/sees").stderr
    assert hub.offsets == [0, 10 << 20]
    assert only_stored(hub).projector.read_bytes() == repository["tiny.mmproj-f16.gguf"]


def test_a_projector_counts_for_disk_space_and_a_false_one_is_left_out(hub, repository):
    hub.claimed_size = 10**15
    assert "needs 2000000.1 GB" in hub.pull("own/sees", status=1).stderr
    hub.claimed_size = None
    repository["tiny.mmproj-f16.gguf"] = repository["tiny-Q4_0.gguf"]
    for _ in ("first", "again"):
        assert "is left out" in hub.pull("own/sees").stderr
        assert only_stored(hub).projector is None
        assert not ModelStore(hub.settings["models_dir"]).unfinished()


def test_a_projector_that_is_named_as_the_model_is_refused(hub, repository, pair, tmp_path):
    link = "hf.co/own/sees/blob/main/tiny.mmproj-f16.gguf"
    assert "Pull own/sees, and its projector comes" in hub.pull(link, status=1).stderr
    assert not hub.downloads
    store = ModelStore(tmp_path / "store")
    with pytest.raises(UserError, match="is a projector"):
        store.identify(GgufFile(pair.projector))
    for name, path, message in (
        (pair.projector.name, pair.projector, "is a projector"),
        ("eyes.gguf", pair.projector, "is a projector"),
        ("mmproj-tiny.gguf", pair.parts[0], "another name"),
    ):
        with path.open("rb") as file, pytest.raises(UserError, match=message):
            store.add({name: file})
    assert store.stored() == []


def test_an_import_takes_the_models_own_projector_under_any_name(pair, tmp_path):
    (folder := tmp_path / "downloads").mkdir()
    for name in ("tiny-Q4_0.gguf", "other-Q4_0.gguf"):
        shutil.copy(pair.parts[0], folder / name)
    shutil.copy(pair.projector, folder / "tiny.mmproj-Q8_0.gguf")

    def models(*arguments):
        return sdcpd("models", *arguments, models_dir=tmp_path / "store")

    assert "with tiny.mmproj-Q8_0.gguf" in models("import", folder / "tiny-Q4_0.gguf").stdout
    assert "is named after tiny" in models("import", folder / "other-Q4_0.gguf").stderr
    other, tiny = ModelStore(tmp_path / "store").stored()
    assert tiny.projector.read_bytes() == pair.projector.read_bytes() and other.projector is None
    assert json.loads(models("show", "--json", tiny.name).stdout)["vision"]


def test_a_stored_drafter_is_weighed_without_its_projector(pair):
    store = ModelStore(pair.place.parents[3])
    file = store.identify_file(pair.parts[0], pair.name)
    target = replace(file, pass_bytes=4 * file.file_bytes)
    assert [Path(each.path) for each in stored_drafters(store, target)] == pair.parts


UNSLOTH = ["mmproj-BF16.gguf", "mmproj-F16.gguf", "mmproj-F32.gguf"]
GGML_ORG = ["mmproj-Qwen3VL-2B-Instruct-F16.gguf", "mmproj-Qwen3VL-2B-Instruct-Q8_0.gguf"]
TWO_SIZES = ["mmproj-gemma-4-E2B-it-Q8_0.gguf", "mmproj-gemma-4-E4B-it-f16.gguf"]


@pytest.mark.parametrize(
    ("model", "others", "expected"),
    [
        ("UD-Q4_K_XL/m-UD-Q4_K_XL-00001-of-00002.gguf", UNSLOTH, UNSLOTH[1]),
        ("m-Q4_0.gguf", UNSLOTH[::2], UNSLOTH[0]),
        ("Qwen3VL-2B-Instruct-Q4_K_M.gguf", GGML_ORG, GGML_ORG[1]),
        ("Qwen3VL-2B-Instruct-BF16.gguf", GGML_ORG, GGML_ORG[0]),
        ("m.Q4_K_M.gguf", ["m.mmproj-f16.gguf", "m.mmproj-q8_0.gguf"], "m.mmproj-q8_0.gguf"),
        ("m.fp16.gguf", ["m.mmproj-fp16.gguf", "m.mmproj-Q8_0.gguf"], "m.mmproj-fp16.gguf"),
        ("m-Q4_0.gguf", ["mmproj-m-Q4_0.gguf", "m.BF16-mmproj.gguf"], "m.BF16-mmproj.gguf"),
        ("m-Q4_0.gguf", ["mmproj-F32.gguf", "mmproj-model-f16.gguf"], "mmproj-model-f16.gguf"),
        ("m.gguf", ["m-mmproj.gguf", "mmproj.txt"], "m-mmproj.gguf"),
        ("gemma-4-E4B-it-Q4_0.gguf", TWO_SIZES, TWO_SIZES[1]),
        ("b/m-Q4_0.gguf", ["mmproj-Q8_0.gguf", "b/mmproj-F32.gguf"], "b/mmproj-F32.gguf"),
        ("m-Q4_0.gguf", ["vision/mmproj-F16.gguf"], "vision/mmproj-F16.gguf"),
        ("text/m-Q4_0.gguf", ["vl/m-Q4_0.gguf", "vl/mmproj-F16.gguf"], None),
        ("MTP/mtp-m-Q4_0.gguf", UNSLOTH, None),
        ("m-Q4_0.gguf", [], None),
        ("m-v2-Q4_0.gguf", ["mmproj-m-Q8_0.gguf", "mmproj-m-v2-F16.gguf"], "mmproj-m-v2-F16.gguf"),
        ("foo-7B-Q4_0.gguf", ["bar-VL-7B-Q4_0.gguf", "mmproj-bar-VL-7B-F16.gguf"], None),
        ("m-head-Q4_0.gguf", ["m-Q4_0.gguf", "mmproj-m-F16.gguf"], "mmproj-m-F16.gguf"),
        ("m-MTP-Q4_0.gguf", ["m-Q4_0.gguf", "mmproj-m-F16.gguf"], "mmproj-m-F16.gguf"),
        ("m-Thinking-Q4_0.gguf", ["m-Q4_0.gguf", "mmproj-m-F16.gguf"], None),
        ("m-Q4_0.gguf", ["mmproj-audio-F16.gguf", "mmproj-vision.gguf"], "mmproj-vision.gguf"),
    ],
)
def test_a_projector_is_chosen_as_publishers_name_and_place_it(model, others, expected):
    assert choose_projector([model, *others], model) == expected

import random
import shutil
import struct
from urllib.parse import quote

import gguf
import numpy as np
import pytest
from filelock import FileLock

from sdcpd.errors import TransientError, UserError
from sdcpd.models.drafters import GENERAL_DRAFTER
from sdcpd.models.gguf_header import read_header
from sdcpd.models.gguf_names import choose_gguf, default_tag
from sdcpd.models.spec import GgufFile, Repository, parse_spec
from sdcpd.models.store import ModelStore
from tests.support.daemon import sdcpd, start_sdcpd, wait_for
from tests.support.pulls import files_of, is_stored, path_of
from tests.support.real_engine import all_logits, in_new_process
from tests.support.stand_in_hub import REVISION
from tests.support.tiny_checkpoint import write_checkpoint
from tests.support.tiny_gguf import write_gguf


def test_a_gguf_is_chosen_by_name_and_then_needs_no_network(hub, tiny_model):
    path = path_of(hub.pull("own/gguf:q4_0"))
    assert path.read_bytes() == tiny_model.read_bytes()
    hub.repositories.clear()
    assert path_of(hub.pull("hf.co/Own/GGUF:Q4_0")) == path


@pytest.mark.parametrize("has_provenance", [True, False])
def test_a_stored_model_is_replaced_only_by_a_whole_new_version(hub, tiny_model, has_provenance):
    files, original = hub.repositories["own/gguf"], tiny_model.read_bytes()
    path = path_of(hub.pull("own/gguf:Q4_0"))
    if not has_provenance:
        path.with_name("provenance.json").unlink()
    hub.pull("own/gguf:Q4_0")
    assert len(hub.downloads) == 1
    files["Tiny-Q4_0.gguf"] = original[:-100]
    assert hub.pull("own/gguf:Q4_0", status=1).stderr.count("Error: Tiny-Q4_0.gguf is trunc") == 1
    assert path.read_bytes() == original
    files["Tiny-Q4_0.gguf"] = original + b"newer"
    assert path_of(hub.pull("own/gguf")).read_bytes() == original + b"newer"


def test_a_converted_model_with_no_provenance_goes_by_the_hubs_date(hub, tmp_path):
    hub.repositories["own/raw"] = files_of(write_checkpoint(tmp_path / "raw"))
    path_of(hub.pull("own/raw:F16")).with_name("provenance.json").unlink()
    assert "Converting" not in hub.pull("own/raw:F16").stderr
    hub.last_modified = "2999-01-01T00:00:00.000Z"
    assert "Converting" in hub.pull("own/raw:F16").stderr
    assert "Converting" not in hub.pull("own/raw:F16").stderr


@pytest.mark.parametrize("has_provenance", [True, False])
def test_an_update_takes_no_file_that_the_hub_has_merely_added(
    hub, tmp_path, tiny_model, has_provenance
):
    hub.repositories["own/raw"] = files_of(write_checkpoint(tmp_path / "raw"))
    hub.repositories["own/gguf"] = {"Tiny-UD-Q4_0.gguf": tiny_model.read_bytes()}
    for name in ("own/raw", "own/gguf"):
        path = path_of(hub.pull(f"{name}:Q4_0"))
        if not has_provenance:
            path.with_name("provenance.json").unlink()
        hub.repositories[name]["T-Q4_0.gguf"] = tiny_model.read_bytes() + b"other"
        assert path_of(hub.pull(f"{name}:Q4_0")) == path
    assert "T-Q4_0.gguf" not in hub.downloads


def test_a_removal_takes_only_the_model_that_is_named_and_need_not_wait(tmp_path, tiny_model):
    store = ModelStore(tmp_path)

    def write(downloads, output):
        shutil.copy(tiny_model, output)
        return {}

    for name in ("Mine.gguf", "mine.gguf"):
        with tiny_model.open("rb") as file:
            store.add({name: file})
    for tag in ("F16", "Q8_0"):
        store.fill(Repository("own/chat", tag), write)
    store.note_spelling(parse_spec("own/chat"), "own/chat")
    with FileLock(tmp_path / "v1/own/chat/.F16.lock"), pytest.raises(TransientError):
        store.remove("own/chat", waits=False)
    store.remove("mine")
    store.remove("own/chat:latest")
    with pytest.raises(UserError, match="Did you mean own/chat:Q8_0"):
        store.remove("own/chat")
    assert [model.name for model in store.stored()] == ["Mine", "own/chat:Q8_0"]


def test_a_header_with_a_senseless_value_is_refused_with_a_message(tmp_path):
    path = write_gguf(tmp_path / "model.gguf", num_layers=1)
    sound = b"embedding_length" + struct.pack("<II", 4, 128)
    assert sound in path.read_bytes()
    nan = b"embedding_length" + struct.pack("<If", 6, float("nan"))
    path.write_bytes(path.read_bytes().replace(sound, nan))
    with pytest.raises(UserError, match="makes no sense"):
        ModelStore(tmp_path).identify(GgufFile(path))


def test_a_replacement_that_was_killed_halfway_leaves_the_old_version(hub):
    path = path_of(hub.pull("own/gguf:Q4_0"))
    path.parent.rename(path.parents[1] / ".Q4_0.replaced")
    hub.repositories.clear()
    assert path_of(hub.pull("own/gguf:Q4_0")) == path


def test_without_a_tag_a_usual_quantisation_is_taken_or_else_the_only_one():
    assert default_tag(["m-Q8_0.gguf", "m-UD-Q4_K_M.gguf"]) == "Q4_K_M"
    assert default_tag(["m-Q8_0.gguf", "m-F16.gguf"]) == "Q8_0"
    assert default_tag(["m-mxfp4.gguf", "mmproj-F16.gguf"]) == "MXFP4"
    assert (
        default_tag(["m-Q2_K.gguf", "m-F16.gguf"]) == default_tag(["model.safetensors"]) == "Q4_K_M"
    )


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (lambda data: b"\n<!doctype html>", "web page"),
        (lambda data: data[: len(data) // 2].ljust(len(data), b"\0"), "only zeros"),
    ],
)
def test_an_import_names_the_users_file_and_what_is_wrong_with_it(tmp_path, damage, cause):
    path = write_gguf(tmp_path / "mine.gguf")
    path.write_bytes(damage(path.read_bytes()))
    with path.open("rb") as file, pytest.raises(UserError, match=rf"^mine\.gguf .*{cause}"):
        ModelStore(tmp_path / "store").add({path.name: file})


def test_the_general_drafter_comes_with_a_model_and_its_absence_is_no_failure(
    hub, tmp_path, tiny_model
):
    for name in ("first", "second", "third"):
        hub.repositories[f"own/{name}"] = {"Tiny-Q4_K_M.gguf": tiny_model.read_bytes()}
    assert "but not the general drafter" in hub.pull("own/first").stderr
    hub.repositories[parse_spec(GENERAL_DRAFTER).id] = hub.repositories["own/first"]
    sdcpd("pull", "own/second", drafts="none", **hub.settings)
    assert not is_stored(tmp_path, GENERAL_DRAFTER)
    assert "own/third" in str(path_of(hub.pull("own/third")))
    assert is_stored(tmp_path, GENERAL_DRAFTER)


def test_a_split_gguf_is_pulled_whole_and_answers_as_the_single_file(hub, tiny_model, tmp_path):
    reader = gguf.GGUFReader(tiny_model)
    (parts := tmp_path / "parts").mkdir()
    writer = gguf.GGUFWriter(parts / "Tiny-Q4_0.gguf", "llama", split_max_tensors=8)
    for name, field in reader.fields.items():
        if not name.startswith("GGUF.") and name != "general.architecture":
            writer.add_key_value(name, field.contents(), *field.types)
    for tensor in reader.tensors:
        writer.add_tensor(tensor.name, tensor.data, raw_dtype=tensor.tensor_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    hub.repositories["own/split"] = {f"Q4_0/{n}": data for n, data in files_of(parts).items()}

    path = path_of(hub.pull("own/split:Q4_0"))
    assert path.name == "Tiny-Q4_0-00001-of-00003.gguf"
    split, single = (in_new_process(all_logits, p, "off", [5, 6, 7]) for p in (path, tiny_model))
    assert np.array_equal(split, single)
    path.with_name("Tiny-Q4_0-00002-of-00003.gguf").unlink()
    assert "00002-of-00003" in sdcpd("pull", path, status=1).stderr


def test_safetensors_are_converted_with_progress_and_not_kept(hub, tmp_path):
    hub.repositories["own/raw"] = files_of(write_checkpoint(tmp_path / "raw"))
    done = hub.pull("own/raw")
    assert "Converting: 100%" in done.stderr and "Quantising to Q4_K_M: 100%" in done.stderr
    kinds = {tensor.kind for tensor in read_header(path_of(done)).tensors}
    assert gguf.GGMLQuantizationType.Q4_K in kinds
    assert not list((tmp_path / "store").rglob("*.safetensors"))


def test_a_killed_pull_is_listed_and_goes_on_where_it_stopped(hub, tmp_path, tiny_model):
    # huggingface_hub writes 10 MiB at a time, so the first half must hold that much.
    data = tiny_model.read_bytes() + random.Random(0).randbytes(22 << 20)
    hub.repositories["own/big"] = {"Big-Q4_0.gguf": data}
    store = ModelStore(tmp_path / "store")
    hub.may_finish.clear()
    pull = start_sdcpd("pull", "own/big:Q4_0", log=tmp_path / "log", **hub.settings)
    try:
        wait_for(lambda: [each.num_bytes for each in store.unfinished()] == [10 << 20])
    finally:
        pull.kill()
        pull.wait()
    assert not is_stored(tmp_path, "own/big:Q4_0")
    assert "own/big:Q4_0 is unfinished" in sdcpd("models", **hub.settings).stderr
    hub.may_finish.set()
    assert path_of(hub.pull("own/big:Q4_0")).read_bytes() == data
    assert hub.offsets == [0, 10 << 20]
    assert store.unfinished() == []


def leave_download(tmp_path, name):
    path = tmp_path / "store/v1/own/gguf/.Q4_0.downloads" / name
    path.parent.mkdir(parents=True)
    path.write_bytes(b"the start of an older revision")
    return path


def test_a_part_of_another_revision_is_fetched_afresh(hub, tmp_path, tiny_model):
    size = leave_download(tmp_path, "Tiny-Q4_0.gguf").stat().st_size
    assert path_of(hub.pull("own/gguf:Q4_0")).read_bytes() == tiny_model.read_bytes()
    assert hub.offsets == [size, 0]


def test_an_unfinished_pull_can_be_removed(tmp_path):
    left = leave_download(tmp_path, ".cache/huggingface/download/a.incomplete")
    size = left.stat().st_size
    store = ModelStore(tmp_path / "store")
    assert store.remove("Own/GGUF:q4_0") == size
    assert not list((tmp_path / "store").rglob("*.incomplete"))


def test_a_link_is_pulled_although_the_hub_limits_each_request_once(hub, tiny_model):
    hub.repositories["own/gguf"]["b/Tiny 1.5-Q4_0.gguf"] = tiny_model.read_bytes()
    hub.limited = set()
    link = "https://huggingface.co/own/gguf/resolve/main/b/Tiny%201.5-Q4_0.gguf?download=true"
    path = path_of(hub.pull(link))
    assert hub.downloads == ["b/Tiny 1.5-Q4_0.gguf"]
    file = f"/own/gguf/resolve/{REVISION}/{hub.downloads[0]}"
    assert hub.limited >= {("GET", "/api/models/own/gguf"), ("HEAD", file), ("GET", file)}
    store = ModelStore(hub.settings["models_dir"])
    (stored,) = store.stored()
    assert store.find(parse_spec(stored.name)) == path


def test_two_pulls_at_once_download_once(hub, tmp_path):
    hub.may_finish.clear()
    log = tmp_path / "log"
    pulls = [start_sdcpd("pull", "own/gguf:Q4_0", log=log, **hub.settings) for _ in range(2)]
    wait_for(lambda: "Waiting for another pull" in log.read_text())
    hub.may_finish.set()
    assert [pull.wait(60) for pull in pulls] == [0, 0]
    assert hub.downloads == ["Tiny-Q4_0.gguf"]


def test_what_cannot_work_is_refused_before_any_weights_are_fetched(hub, tmp_path):
    hub.repositories["own/other"] = files_of(write_checkpoint(tmp_path / "a", model_type="mamba"))
    assert "Use a GGUF repository" in hub.pull("own/other", status=1).stderr
    assert "Q4_0, Q4_0_4_4, Q8_0" in hub.pull("own/gguf:Q5_K", status=1).stderr
    assert "has no repository own/absent" in hub.pull("own/absent", status=1).stderr
    hub.claimed_size = 10**15
    assert "Free some space" in hub.pull("own/gguf:Q4_0", status=1).stderr
    assert not hub.downloads
    assert ModelStore(tmp_path / "store").unfinished() == []


def test_a_damaged_download_or_a_truncated_file_is_not_stored(hub, tmp_path):
    assert "is truncated" in hub.pull("own/gguf:Q8_0", status=1).stderr
    hub.damages = True
    assert "arrived damaged" in hub.pull("own/gguf:Q4_0", status=1).stderr
    assert not is_stored(tmp_path, "own/gguf:Q8_0") and not is_stored(tmp_path, "own/gguf:Q4_0")


def test_a_damaged_header_is_read_or_refused_with_a_message(tiny_model, tmp_path):
    data, randomness, path = tiny_model.read_bytes(), random.Random(0), tmp_path / "model.gguf"
    store, num_refused = ModelStore(tmp_path), 0
    for _ in range(400):
        changed = bytearray(
            data[: randomness.choice((None, None, None, randomness.randrange(9000)))]
        )
        for place in (randomness.randrange(randomness.choice((1000, 8000))) for _ in range(2)):
            changed[place : place + 1] = randomness.randbytes(1)
        path.write_bytes(changed)
        try:
            store.identify(GgufFile(path))
        except UserError as error:
            assert str(path) in str(error)
            num_refused += 1
    assert 100 < num_refused < 400


@pytest.mark.parametrize(
    ("quantisation", "expected"),
    [("Q4_K_M", "m.Q4_K_M.gguf"), ("F16", "m-fp16.gguf"), ("Q4_0", "m-q4_0.gguf")],
)
def test_a_quantisation_is_matched_as_publishers_spell_it(quantisation, expected):
    files = ["mmproj-F16.gguf", "m-BF16.gguf", "m-fp16.gguf", "m.Q4_K_M.gguf", "m-q4_0.gguf"]
    assert choose_gguf("own/repo", files, quantisation) == [expected]


GEMMA = [
    "MTP/mtp-gemma-4-E2B-it-Q4_0.gguf",
    "MTP/mtp-gemma-4-E2B-it-BF16.gguf",
    "eagle3-Q4_0.gguf",
    "imatrix_unsloth.gguf",
    "mmproj-F16.gguf",
    "Q4_0/gemma-4-E2B-it-Q4_0-00001-of-00002.gguf",
    "Q4_0/gemma-4-E2B-it-Q4_0-00002-of-00002.gguf",
    "gemma-4-E2B-it-UD-Q4_K_XL.gguf",
]


def test_side_files_are_neither_chosen_nor_offered_unless_linked_to():
    assert choose_gguf("own/repo", GEMMA, "Q4_0") == GEMMA[5:7]
    with pytest.raises(UserError, match=r"colon: Q4_0, UD-Q4_K_XL\.$"):
        choose_gguf("own/repo", GEMMA, "BF16")
    for linked, expected in ((GEMMA[0], GEMMA[:1]), (GEMMA[6], GEMMA[5:7])):
        spec = parse_spec(f"https://huggingface.co/own/repo/blob/main/{linked}")
        assert choose_gguf(spec.id, GEMMA, spec.quantisation) == expected


@pytest.mark.parametrize(
    "name", ["gemma-4-E2B_q4_0-it.gguf", "Qwen3.5-4B-MTP-Q4_0.gguf", "m-Q4_0-imatrix.gguf"]
)
def test_a_model_is_found_and_offered_whatever_surrounds_its_quantisation(name):
    files = ["m-Q4_0_4_4.gguf", name]
    assert choose_gguf("own/repo", files, "Q4_0") == [name]
    with pytest.raises(UserError, match=r"colon: Q4_0, Q4_0_4_4\.$"):
        choose_gguf("own/repo", files, "Q8_0")


def test_every_link_names_its_own_file_and_one_folder_of_the_store():
    randomness = random.Random(0)
    for _ in range(300):
        path = "".join(randomness.choices([*"a.-_/ é\0ß", "..", "Q4_0"], k=8)) + ".gguf"
        spec = parse_spec(f"hf.co/own/repo/blob/main/{quote(path)}")
        assert "/" not in spec.quantisation and not spec.quantisation.startswith(".")
        assert parse_spec(spec.name) == spec
        assert choose_gguf(spec.id, ["other-Q4_0.gguf", path], spec.quantisation) == [path]


def test_a_spec_that_names_nothing_is_refused():
    assert parse_spec("own/repo") == Repository("own/repo", "Q4_K_M")
    for text in (
        "",
        "llama3",
        "absent.gguf",
        "../up",
        "a/b/c",
        "a/b:../c",
        "a/" + "b" * 5000,
        "a\0",
        "a/b:..",
        "https://example.com/a/b/blob/main/m.gguf",
        "hf.co/a/b/blob/main/model.safetensors",
        "hf.co/a/b/blob/v2/m.gguf",
        "~nobody-at-all/m",
    ):
        with pytest.raises(UserError):
            parse_spec(text)

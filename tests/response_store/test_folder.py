"""The files of stored responses: their format, damage, budget and lifetime."""

import json
import random
import resource
import time
from pathlib import Path

import pytest
from msgspec.structs import replace

from sdcpd.config.settings import Config
from sdcpd.response_store.file_format import Kind, Record, read_contents
from sdcpd.response_store.folder import MIN_COUNTED_BYTES, Key, NotStored, ResponseFolder

FINISHED = [Record(Kind.REQUEST, b"{}"), Record(Kind.RESPONSE, b'{"id": 1}')]
EVENTS = [Record.of_json(Kind.EVENT, {"sequence_number": n}) for n in range(20)]


def key(owner, id):
    return Key(f"{owner:032x}", f"{id:024x}")


class Folder(ResponseFolder):
    def __init__(self, state, **settings):
        self.config = Config(state_dir=str(state), **settings)
        super().__init__(lambda: self.config)
        self.scan()

    def files(self):
        return sorted(Path(self.config.state_dir).glob("responses.v1/*"))

    def has(self, key):
        return self.read(key, ()) is not None


def test_a_file_that_a_daemon_wrote_in_format_1_opens_whole():
    path = Path(__file__).with_name("format-1.bin")
    contents = read_contents(path)
    assert contents.num_bytes == path.stat().st_size
    assert json.loads(contents.request)["input"] == "Say hello."
    assert contents.session.contract.scope == contents.scope
    assert "".join(event.get("delta", "") for event in contents.events) == "Hello, I"
    assert json.loads(contents.response) == contents.events[-1]["response"]


@pytest.mark.parametrize("seed", range(200))
def test_a_damaged_file_gives_a_beginning_of_its_events_and_can_be_appended_to(tmp_path, seed):
    randomness, folder = random.Random(seed), Folder(tmp_path)
    folder.append(key(1, 1), [FINISHED[0], *EVENTS])
    (path,) = folder.files()
    data = bytearray(path.read_bytes())
    at = randomness.randrange(len(data))
    match seed % 3:
        case 0:
            del data[at:]
        case 1:
            data[at] ^= 1 << randomness.randrange(8)
        case 2:
            data[at:] = bytes(len(data) - at)
    path.write_bytes(data)

    folder = Folder(tmp_path)
    if not (unfinished := folder.unfinished()):
        assert at < FINISHED[0].num_bytes + EVENTS[0].num_bytes and not folder.files()
        return
    count = len(unfinished[key(1, 1)].events)
    assert count < len(EVENTS)
    folder.append(key(1, 1), [*EVENTS[count:], FINISHED[1]])
    events = folder.read(key(1, 1), [Kind.EVENT]).events
    assert events == [{"sequence_number": n} for n in range(20)]


def test_a_session_that_cannot_be_decoded_costs_neither_its_response_nor_the_start(tmp_path):
    Folder(tmp_path).append(key(1, 1), [FINISHED[0], Record(Kind.SESSION, b"\xa0"), *EVENTS])
    folder = Folder(tmp_path)
    assert folder.unfinished_sessions() == []
    (saved,) = folder.unfinished().values()
    assert saved.session is None and len(saved.events) == len(EVENTS)


def test_a_write_that_failed_half_way_can_be_repeated(tmp_path):
    folder = Folder(tmp_path)
    folder.append(key(1, 1), [FINISHED[0]])
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    try:
        with pytest.raises(NotStored, match="too large"):
            folder.append(key(1, 1), EVENTS)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    folder.append(key(1, 1), EVENTS)
    assert len(read_contents(folder.files()[0]).events) == len(EVENTS)


def test_a_response_that_was_whole_but_not_renamed_is_finished(tmp_path):
    folder = Folder(tmp_path)
    folder.append(key(1, 1), FINISHED)
    (path,) = folder.files()
    path.rename(f"{path}.unfinished")
    folder = Folder(tmp_path)
    assert folder.unfinished() == {} and folder.has(key(1, 1))


def test_the_owner_who_holds_most_loses_the_oldest_that_is_finished(tmp_path):
    folder = Folder(tmp_path, response_disk=5 * MIN_COUNTED_BYTES)
    folder.append(key(1, 0), FINISHED)
    folder.append(key(2, 0), [FINISHED[0], *EVENTS])
    for id in range(1, 10):
        folder.append(key(2, id), FINISHED)
        folder.renew(key(2, 1))
    assert [id for id in range(1, 10) if folder.has(key(2, id))] == [1, 8, 9]
    assert folder.has(key(1, 0)) and list(Folder(tmp_path).unfinished()) == [key(2, 0)]

    with pytest.raises(NotStored, match="response_disk"):
        folder.append(key(1, 1), [Record(Kind.REQUEST, bytes(6 * MIN_COUNTED_BYTES))])
    assert len(folder.files()) == 5
    folder.config = replace(folder.config, response_disk=0)
    folder.collect()
    assert [path.suffix for path in folder.files()] == [".unfinished"]


def test_nothing_is_deleted_for_a_response_that_would_still_not_fit(tmp_path):
    folder, large = Folder(tmp_path, response_disk=5 * MIN_COUNTED_BYTES), 3 * MIN_COUNTED_BYTES
    folder.append(key(1, 0), FINISHED)
    folder.append(key(2, 0), [Record(Kind.REQUEST, bytes(large))])
    with pytest.raises(NotStored, match="response_disk"):
        folder.append(key(2, 1), [Record(Kind.REQUEST, bytes(large))])
    assert folder.has(key(1, 0))
    folder.append(key(2, 0), FINISHED[1:])
    folder.append(key(2, 1), [Record(Kind.REQUEST, bytes(large))])


@pytest.mark.parametrize("hours_later", [25, -25])
def test_responses_expire_whether_or_not_a_daemon_runs(tmp_path, monkeypatch, hours_later):
    folder, began = Folder(tmp_path), time.time()
    for id in range(2):
        folder.append(key(1, id), FINISHED)
    folder.append(key(1, 2), [FINISHED[0], *EVENTS])
    monkeypatch.setattr(time, "time", lambda: began + 1800 * hours_later)
    folder.renew(key(1, 1))
    monkeypatch.setattr(time, "time", lambda: began + 3600 * hours_later)
    assert not folder.has(key(1, 0)) and folder.has(key(1, 1))
    folder.collect()
    assert len(folder.files()) == 2
    assert Folder(tmp_path).files() == []

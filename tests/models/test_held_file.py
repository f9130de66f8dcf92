"""A model's files under every kind of change. `tests/daemon/test_changed_files.py` serves them."""

import contextlib
import hashlib
import os
import random
from pathlib import Path

import pytest

from sdcpd.models.gguf_names import parts_of
from sdcpd.models.held_file import FileChanged, HeldFile, check_unchanged
from sdcpd.models.identity import ModelFile
from sdcpd.models.stamps import stamps_of
from tests.support.daemon import wait_for


def rename_over(path, content):
    path.with_name("new").write_bytes(content)
    path.with_name("new").rename(path)


def overwrite_keeping_the_time(path, content):
    before = path.stat()

    def write():
        path.write_bytes(content)
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
        return path.stat().st_ctime_ns != before.st_ctime_ns

    wait_for(write, pause_s=0.002)  # some file systems' clocks move only every few milliseconds


def chmod(path):
    before = path.stat().st_ctime_ns

    def change():
        path.chmod(0o400)
        return path.stat().st_ctime_ns != before

    wait_for(change, pause_s=0.002)  # as above


def content_at(file):
    path = Path(file.path)
    return b"".join(path.with_name(name).read_bytes() for name in parts_of(path.name))


def write_model(folder, num_parts):
    folder.mkdir(exist_ok=True)
    parts = [folder / name for name in parts_of(f"m-00001-of-{num_parts:05}.gguf")]
    for number, part in enumerate(parts):
        part.write_bytes(b"part %d" % number)
    content = b"".join(part.read_bytes() for part in parts)
    digest = hashlib.sha256(content).digest()
    file = ModelFile("m", str(parts[0]), digest, b"", 1, 1, len(content), 1, stamps_of(parts))
    return file, parts


@pytest.mark.parametrize(
    "change",
    [Path.unlink, chmod, lambda path: rename_over(path, b"others")],
    ids=["deleted", "chmod", "renamed over"],
)
async def test_the_original_outlasts_a_change_that_leaves_its_bytes_alone(tmp_path, change):
    file, parts = write_model(tmp_path, 3)
    with contextlib.closing(HeldFile(file)) as held:
        assert await held.current() == file
        change(parts[1])
        current = await held.current()
        check_unchanged(current)
        assert content_at(current) == b"part 0part 1part 2"
    assert not Path(current.path).parent.exists()


async def test_an_overwritten_file_is_refused_until_the_original_is_back(tmp_path):
    file, parts = write_model(tmp_path, 2)
    with contextlib.closing(HeldFile(file)) as held:
        overwrite_keeping_the_time(parts[1], b"others")
        with pytest.raises(FileChanged):
            check_unchanged(file)
        with pytest.raises(FileChanged, match="Put the original back"):
            await held.current()
        rename_over(parts[1], b"part 1")
        assert (await held.current()).path == file.path
        parts[1].unlink()  # the file that was put back is now the one that is held
        assert content_at(await held.current()) == b"part 0part 1"


async def test_no_run_of_changes_gives_other_bytes_or_refuses_the_right_ones(tmp_path):
    outcomes = set()
    for seed in range(25):
        dice = random.Random(seed)
        file, parts = write_model(tmp_path / str(seed), dice.randint(1, 2))
        original = content_at(file)
        with contextlib.closing(HeldFile(file)) as held:
            for _ in range(8):
                number = dice.randrange(len(parts))
                part = parts[number]
                content = dice.choice([b"part %d" % number, b"part %d" % number, b"others", b""])
                change = dice.choice(["overwrite", "rename", "delete"])
                if change == "overwrite" and part.exists():
                    overwrite_keeping_the_time(part, content)
                elif change == "delete":
                    part.unlink(missing_ok=True)
                else:
                    rename_over(part, content)
                try:
                    assert content_at(await held.current()) == original, seed
                    outcomes.add("served")
                except FileChanged:
                    assert not all(map(Path.exists, parts)) or content_at(file) != original, seed
                    outcomes.add("refused")
    assert outcomes == {"served", "refused"}

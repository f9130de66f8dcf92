"""What the tests of pulls ask about a store and a finished command."""

from pathlib import Path

from sdcpd.models.spec import parse_spec
from sdcpd.models.store import ModelStore


def path_of(done):
    return Path(done.stdout.splitlines()[-1])


def is_stored(tmp_path, spec):
    return ModelStore(tmp_path / "store").find(parse_spec(spec)) is not None


def files_of(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}

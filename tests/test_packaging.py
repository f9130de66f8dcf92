import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from sdcpd.engine.kernels.binary import supported_variants
from tests.support.daemon import Daemon

ROOT = Path(__file__).parents[1]


@pytest.mark.slow
def test_a_wheel_built_from_the_source_distribution_serves_with_its_own_kernels(
    tmp_path, tiny_model
):
    copy, unpacked = tmp_path / "copy", tmp_path / "unpacked"
    shutil.copytree(ROOT, copy, ignore=shutil.ignore_patterns(".*", "*.so", "*.egg-info", "build"))
    subprocess.run([sys.executable, "-m", "build", "--no-isolation"], cwd=copy, check=True)
    (wheel,) = copy.glob("dist/*.whl")
    zipfile.ZipFile(wheel).extractall(unpacked)
    data_files = {
        p.relative_to(copy)
        for p in (copy / "sdcpd").rglob("*.*")
        if p.suffix not in (".py", ".pyc", ".c", ".h")
    }
    assert data_files and all((unpacked / path).exists() for path in data_files)

    # Other tests run on one thread. This one leaves the number to the daemon, as a user does.
    with Daemon(tmp_path, tiny_model, threads=0, PYTHONPATH=unpacked) as daemon:
        assert daemon.chat("Hi", max_tokens=3).usage.completion_tokens == 3
        if supported_variants():
            assert daemon.instances("verifier")[0]["kernels"].startswith("sdcpd ")
            mapped = [m.path for process in daemon.processes() for m in process.memory_maps()]
            assert {Path(path).is_relative_to(unpacked) for path in mapped if "libavx" in path} == {
                True
            }


def test_set_up_names_a_missing_prerequisite(tmp_path):
    def set_up(python, **environment):
        command = ["/bin/sh", ROOT / "scripts/set-up.sh", python, tmp_path / "venv"]
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
        assert done.returncode == 1
        return done.stderr

    assert "Python 3.11 or later" in set_up("absent")
    assert "a C compiler" in set_up(sys.executable, CC="absent")
    assert "a C++ compiler" in set_up(sys.executable, CC="true", CXX="absent")

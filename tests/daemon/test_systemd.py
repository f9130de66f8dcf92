import os
import re
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from sdcpd.config.settings import Config
from tests.support.daemon import Daemon, wait_for

ROOT = Path(__file__).parents[2]


def test_systemd_hears_of_progress_readiness_life_and_a_draining_stop(tmp_path, tiny_model):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
        manager.bind(address := f"\0sdcpd-test-{os.getpid()}")
        manager.settimeout(60)

        def heard_until(last):
            heard = []
            while last not in heard:
                heard.append(manager.recv(4096).decode())
            return heard

        environment = {"NOTIFY_SOCKET": "@" + address[1:], "WATCHDOG_USEC": 600_000}
        daemon = Daemon(tmp_path, tiny_model, **environment).launch()
        try:
            starting = "\n".join(heard_until("READY=1"))
            assert daemon.say("Hi", max_tokens=2)
            assert "STATUS=Loading" in starting and "EXTEND_TIMEOUT_USEC=" in starting
            heard_until("WATCHDOG=1")

            verifier = psutil.Process(daemon.instances("verifier")[0]["pid"])
            assert "NOTIFY_SOCKET" not in verifier.environ()
            stream = daemon.chat("Hi", max_tokens=300, stream=True, extra={"speculative": False})
            next(stream)
            verifier.suspend()
            daemon.process.terminate()
            wait_for(lambda: daemon.health() == 503)
            heard_until("STOPPING=1")
            assert daemon.send("/v1/completions", {"prompt": "a"}).status == 503
            verifier.resume()
            assert list(stream)[-1].timings["predicted_n"] == 300
            assert daemon.process.wait(20) == 0
        finally:
            daemon.stop()


def test_lines_for_the_journal_carry_their_priority(tmp_path):
    code = "import logging, sdcpd.processes.log_format as l; l.log_to_stderr('x', 'info')"
    code += "; logging.warning('a\\nb')"
    with (tmp_path / "journal").open("w") as journal:
        stream = os.fstat(journal.fileno())
        environment = os.environ | {"JOURNAL_STREAM": f"{stream.st_dev}:{stream.st_ino}"}
        subprocess.run([sys.executable, "-c", code], stderr=journal, env=environment, check=True)
    assert (tmp_path / "journal").read_text() == "<4>x: a\n<4>b\n"


@pytest.fixture(scope="module")
def staged(tmp_path_factory):
    root = tmp_path_factory.mktemp("root")

    # To save time, pip compiles no bytecode and the compiler refuses our kernels, which must not
    # stop an installation. test_packaging.py builds them. llama.cpp's build ignores CPPFLAGS.
    environment = os.environ | {"PIP_COMPILE": "0", "CPPFLAGS": "--no-such-option"}

    def make(target):
        command = ["make", target, f"DESTDIR={root}", f"PYTHON={sys._base_executable}"]
        subprocess.run(command, cwd=ROOT, env=environment, check=True)

    make("install")
    return root, make


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="needs systemd-analyze")
def test_the_unit_is_hardened_with_and_without_a_gpu(tmp_path):
    unit = (ROOT / "systemd/sdcpd.service").read_text()
    drop_ins = (ROOT / f"systemd/{name}.conf" for name in ("cuda", "gpu", "require-gpu"))
    for text in (unit, unit + "".join(path.read_text() for path in drop_ins)):
        (tmp_path / "sdcpd.service").write_text(text)
        command = ["systemd-analyze", "security", "--offline=true", tmp_path / "sdcpd.service"]
        report = subprocess.run(command, capture_output=True, text=True, check=True)
        assert "Unknown key" not in report.stderr
        assert float(re.search(r"exposure level for \S+ ([\d.]+)", report.stdout)[1]) <= 2.5


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="needs systemd-analyze")
@pytest.mark.parametrize("unit", ["sdcpd.service", "sdcpd-user.service"])
def test_systemd_finds_no_fault_in_the_units(tmp_path, unit):
    service = (ROOT / "systemd" / unit).read_text()
    # The programs must exist, and nothing is installed here.
    (tmp_path / "sdcpd.service").write_text(re.sub(r"[%/]\S*/bin/\w+", "/bin/true", service))
    shutil.copy(ROOT / "systemd/sdcpd.socket", tmp_path)
    report = subprocess.run(["systemd-analyze", "verify", *tmp_path.iterdir()], capture_output=True)
    assert (report.returncode, report.stderr) == (0, b"")
    assert (
        f"ListenStream={Config().host}:{Config().port}" in (tmp_path / "sdcpd.socket").read_text()
    )


@pytest.mark.slow
def test_installing_again_keeps_the_settings_and_uninstalling_keeps_data(staged):
    root, make = staged
    python, config = root / "opt/sdcpd/bin/python", root / "etc/sdcpd/sdcpd.toml"
    check = "from sdcpd.serve.daemon import Daemon; import sdcpd; print(sdcpd.__file__)"
    assert str(root) in subprocess.check_output([python, "-I", "-c", check], text=True)
    assert str(root) not in (root / "usr/local/bin/sdcpd").read_text()
    assert not (root / "usr/local/lib/systemd/system/sdcpd.service.d/gpu.conf").exists()
    assert (root / "usr/local/lib/systemd/system/sdcpd.socket").exists()

    config.write_text("port = 1\n")
    make("install")
    assert config.read_text() == "port = 1\n"
    make("uninstall")
    assert [path for path in root.rglob("*") if not path.is_dir()] == [config]

"""Importing a module starts nothing. `make lint` checks which modules may import which."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.daemon import user_says

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="these read Linux's /proc")

IMPORT_EVERYTHING = """
import importlib, json, os, pathlib, signal, sys, threading
import llama_cpp, psutil, sdcpd

def state():
    process = psutil.Process()
    handlers = [repr(signal.getsignal(number)) for number in signal.valid_signals()]
    return [
        threading.active_count(), process.children(), process.num_fds(), dict(os.environ), handlers
    ]

starts = []
for name in ("llama_backend_init", "llama_log_set"):
    setattr(llama_cpp.llama_cpp, name, lambda *_, name=name: starts.append(name))
before = state()
root = pathlib.Path(sdcpd.__file__).parent
paths = [path for path in root.rglob("*.py") if path.stem != "__main__"]
for path in paths:
    parts = path.relative_to(root.parent).with_suffix("").parts
    importlib.import_module(".".join(parts).removesuffix(".__init__"))
print(json.dumps({"count": len(paths), "starts": starts, "before": before, "after": state()}))
"""


def test_importing_every_module_starts_no_thread_process_or_back_end():
    found = json.loads(subprocess.check_output([sys.executable, "-c", IMPORT_EVERYTHING]))
    assert found["count"] > 100 and found["starts"] == []
    assert found["after"] == found["before"]


def test_serve_has_loaded_none_of_the_native_code_that_its_children_run(tiny_daemon):
    schema = {"name": "answer", "schema": {"type": "boolean"}}
    request = {"messages": user_says("Hi"), "max_tokens": 5}
    request["response_format"] = {"type": "json_schema", "json_schema": schema}
    assert tiny_daemon.send("/v1/chat/completions", request).status == 200

    def native_code(processes):
        maps = "".join(Path(f"/proc/{each.pid}/maps").read_text() for each in processes)
        return {name for name in ("libllama", "libggml", "llguidance") if name in maps}

    serve = tiny_daemon.processes()[0]
    assert native_code([serve]) == set()
    assert native_code(serve.children()) == {"libllama", "libggml", "llguidance"}


def test_the_architecture_names_every_folder_and_only_files_that_exist():
    root = Path(__file__).parents[1]
    named = set(
        re.findall(r"`([\w/]+(?:/|\.py|\.[ch]))`", (root / "docs/architecture.md").read_text())
    )
    package = root / "sdcpd"
    assert {f"{path.parent.name}/" for path in package.glob("*/__init__.py")} <= named
    paths = [f"{path}/" if path.is_dir() else str(path) for path in (package, *package.rglob("*"))]
    missing = {name for name in named if not any(path.endswith(f"/{name}") for path in paths)}
    assert missing == {"v1/"}  # a folder of the model store

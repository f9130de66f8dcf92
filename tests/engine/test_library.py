import subprocess
import sys

import pytest

# Prints the calls that start llama.cpp: those made by importing, and those made after two uses.
PROGRAM = """
import contextlib, importlib, pathlib, pkgutil
from llama_cpp import llama_cpp
import sdcpd.engine
from sdcpd.errors import UserError

calls = []
def note_calls(name):
    real = getattr(llama_cpp, name)
    setattr(llama_cpp, name, lambda *arguments: (calls.append(name), real(*arguments)))
note_calls("llama_log_set")
note_calls("llama_backend_init")

for module in pkgutil.walk_packages(sdcpd.engine.__path__, "sdcpd.engine."):
    if not module.name.startswith("sdcpd.engine.kernels.lib"):
        importlib.import_module(module.name)
print(calls)
absent = pathlib.Path("absent.gguf")
for _ in range(2):
    with contextlib.suppress(UserError):
        sdcpd.engine.library.{use}
print(calls)
"""
USES = [
    "has_gpu()",
    "build_description()",
    "open_model(absent)",
    "quantise(absent, absent, 'Q4_0', print)",
]


@pytest.mark.slow
@pytest.mark.parametrize("use", USES)
def test_llama_cpp_starts_once_at_its_first_use_and_not_at_import(use):
    command = [sys.executable, "-c", PROGRAM.format(use=use)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.stderr == ""
    assert done.stdout.splitlines() == ["[]", "['llama_log_set', 'llama_backend_init']"]

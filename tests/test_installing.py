"""The scripts that set up and install, with real pip on wheels that stand in for long builds."""

import os
import platform
import shutil
import subprocess
import sys
import zipfile
from importlib.metadata import version
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PYTHON = sys._base_executable
PINNED = version("llama-cpp-python")
LIBLLAMA, VULKAN = "llama_cpp/lib/libllama.so", "llama_cpp/lib/libggml-vulkan.so"
MTMD = "llama_cpp/lib/libmtmd.so"
# It stands in for llama-cpp-python's build, by handing over one of two wheels.
BACKEND = """
import glob, os, shutil

def build_wheel(folder, config_settings=None, metadata_directory=None):
    has_mtmd = "LLAVA_BUILD=ON" in os.environ.get("SKBUILD_CMAKE_DEFINE", "")
    (wheel,) = glob.glob(os.environ["NEW" if has_mtmd else "OLD"] + "/llama*")
    with open(os.environ["BUILDS"], "a") as builds:
        builds.write(".")
    return os.path.basename(shutil.copy(wheel, folder))
"""

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="modules and units are Linux's")


def write_wheels(folder, *libraries):
    """Each library holds the folder's name, which tells where an installed one came from."""
    folder.mkdir()
    for name, number, files in ("llama_cpp_python", PINNED, libraries), ("sdcpd", "1", ()):
        info = f"{name}-{number}.dist-info"
        texts = dict.fromkeys(files, folder.name) | {
            f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {number}\n",
            f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        }
        texts[f"{info}/RECORD"] = "".join(f"{path},,\n" for path in [*texts, f"{info}/RECORD"])
        with zipfile.ZipFile(folder / f"{name}-{number}-py3-none-any.whl", "w") as wheel:
            for path, text in texts.items():
                wheel.writestr(path, text)
    return folder


@pytest.fixture
def run(tmp_path):
    """Runs a script as a user with an empty home, a stand-in for glslc, and no network."""
    glslc = tmp_path / "bin/glslc"
    glslc.parent.mkdir()
    glslc.write_text("#!/bin/sh\necho ${GLSLC_VERSION:-1}\n")
    glslc.chmod(0o755)
    usual = {"PATH": f"{glslc.parent}:{os.defpath}", "HOME": tmp_path, "PIP_NO_INDEX": "1"}

    def run(script, *arguments, fails=False, **environment):
        command = ["sh", ROOT / "scripts" / script, *arguments]
        done = subprocess.run(command, env=usual | environment, capture_output=True, text=True)
        assert bool(done.returncode) == fails, done.stderr
        return done.stderr if fails else done.stdout

    return run


@pytest.fixture
def kept_module(run, tmp_path):
    """Stops a build at its start, to learn where its module belongs, and puts one there."""
    run("gpu-module.sh", PYTHON, "vulkan", fails=True, TMPDIR=os.devnull)
    (folder,) = tmp_path.glob(".cache/sdcpd/gpu-modules/*")
    assert not any(folder.iterdir())
    (folder / "libggml-vulkan.so").write_text("kept")
    return folder / "libggml-vulkan.so"


def test_a_module_is_kept_until_its_flags_or_tools_change(run, kept_module):
    assert PINNED in kept_module.parent.name
    assert run("gpu-module.sh", PYTHON, "vulkan") == f"{kept_module}\n"
    for change in {"CMAKE_ARGS": "-DA=B"}, {"GLSLC_VERSION": "2"}:
        said = run("gpu-module.sh", PYTHON, "vulkan", fails=True, TMPDIR=os.devnull, **change)
        assert "Checking the tools" in said


def test_a_gpu_that_cannot_be_built_for_is_refused_at_once(run, tmp_path):
    venv = tmp_path / "venv"
    assert "not 'amd'" in run("set-up.sh", PYTHON, venv, fails=True, GPU="amd")
    assert "needs macOS" in run("set-up.sh", PYTHON, venv, fails=True, GPU="metal")
    assert "not 'cuda'" in run("dist.sh", PYTHON, venv, fails=True, GPU="cuda")
    (tmp_path / "bin/glslc").write_text("#!/bin/sh\nexit 127\n")
    for script in "set-up.sh", "dist.sh":
        assert "apt install glslc" in run(script, PYTHON, venv, fails=True, GPU="vulkan")
    assert not venv.exists()


@pytest.mark.skipif(platform.machine() != "x86_64", reason="Arm must be the other architecture")
def test_wheels_that_cannot_be_built_here_are_refused_at_once(run, tmp_path):
    def refusal(**environment):
        return run("dist.sh", PYTHON, tmp_path / "dist", fails=True, **environment)

    assert "not for 'riscv64'" in refusal(ARCH="riscv64")
    assert "their own architecture" in refusal(ARCH="aarch64", GPU="vulkan")
    (tmp_path / "bin/aarch64-linux-gnu-g++").symlink_to("/bin/false")
    assert "apt install g++-aarch64-linux-gnu" in refusal(ARCH="arm64")


@pytest.mark.slow
def test_a_linked_gpu_is_replaced_once_and_then_only_the_module_changes(run, kept_module, tmp_path):
    venv = tmp_path / "venv"
    linked = write_wheels(tmp_path / "linked", LIBLLAMA, MTMD, VULKAN, f"{VULKAN}.1")
    plain = write_wheels(tmp_path / "plain", LIBLLAMA, MTMD)

    def libraries_after(wheels, **environment):
        run("set-up.sh", PYTHON, venv, "sdcpd", PIP_FIND_LINKS=wheels, **environment)
        return {path.name: path.read_text() for path in venv.glob("lib/*/*/llama_cpp/lib/*")}

    # This is how an earlier release left its environment.
    subprocess.run([PYTHON, "-m", "venv", venv], check=True)
    subprocess.run([venv / "bin/pip", "install", "--no-index", *linked.iterdir()], check=True)
    (venv / "gpu").write_text("vulkan\n")

    rebuilt = {"libllama.so": "plain", "libmtmd.so": "plain"}
    assert libraries_after(plain) == rebuilt | {"libggml-vulkan.so": "kept"}
    assert libraries_after(linked, GPU="none") == rebuilt


@pytest.mark.slow
def test_a_build_without_mtmd_is_replaced_and_not_taken_from_pips_cache(run, tmp_path):
    venv, builds = tmp_path / "venv", tmp_path / "builds"
    old = write_wheels(tmp_path / "old", LIBLLAMA)
    new = write_wheels(tmp_path / "new", LIBLLAMA, MTMD)
    (sources := tmp_path / "sources").mkdir()
    name = f"llama_cpp_python-{PINNED}"
    (tmp_path / name).mkdir()
    (tmp_path / name / "backend.py").write_text(BACKEND)
    (tmp_path / name / "pyproject.toml").write_text(
        '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n'
    )
    shutil.make_archive(sources / name, "gztar", tmp_path, name)
    settings = {"PIP_FIND_LINKS": sources, "OLD": old, "NEW": new, "BUILDS": builds}

    # This is how the last release left its environment, and pip's cache.
    subprocess.run([PYTHON, "-m", "venv", venv], check=True)
    install = [venv / "bin/pip", "install", "--no-index", "llama-cpp-python"]
    subprocess.run(install, env=settings | {"HOME": tmp_path}, check=True)
    (venv / "llama-cpp").write_text("cpu\n")
    assert list(tmp_path.glob(".cache/pip/wheels/**/*.whl"))

    def set_up():
        run("set-up.sh", PYTHON, venv, *old.glob("sdcpd*"), **settings)
        (library,) = venv.glob(f"lib/*/*/{MTMD}")
        return library

    set_up().unlink()
    num_builds = len(builds.read_text())
    assert set_up().read_text() == "new" and len(builds.read_text()) == num_builds


@pytest.mark.slow
def test_the_services_are_installed_from_wheels_without_a_compiler(run, tmp_path):
    root, cpu = tmp_path / "root", write_wheels(tmp_path / "cpu", LIBLLAMA, MTMD)
    vulkan = write_wheels(tmp_path / "vulkan", LIBLLAMA, MTMD, VULKAN)
    venv = root / "opt/sdcpd"

    def install(kind, wheels, **others):
        settings = {"DESTDIR": root, "PYTHON": PYTHON, "CC": "absent", "CXX": "absent"}
        return run("install.sh", "install", kind, WHEELS=wheels, **settings, **others)

    def drop_ins(kind):
        files = root.glob(f"**/systemd/{kind}/sdcpd.service.d/*")
        return {line for path in files for line in path.read_text().splitlines()}

    assert "Run make dist" in install("system", tmp_path, fails=True)
    assert "for images" in install("system", write_wheels(tmp_path / "old", LIBLLAMA), fails=True)
    assert "cannot use a GPU" in install("system", cpu, fails=True, GPU="vulkan")
    assert "GPU=cuda" in install("system", vulkan, fails=True, GPU="cuda")
    assert not root.exists()

    required = "Environment=SDCPD_REQUIRE_GPU=true"
    install("system", vulkan)
    assert "PrivateDevices=no" in drop_ins("system") and required not in drop_ins("system")
    install("system", cpu)
    assert not drop_ins("system")
    assert [path.read_text() for path in venv.glob("lib/*/*/llama_cpp/lib/*")] == ["cpu", "cpu"]

    # Both kinds share one environment here, which spares making a second.
    (root / tmp_path.relative_to("/") / ".local/lib").mkdir(parents=True)
    (root / tmp_path.relative_to("/") / ".local/lib/sdcpd").symlink_to(venv)
    install("user", vulkan, GPU="vulkan")
    assert drop_ins("user") >= {required, "NoNewPrivileges=no"}


@pytest.mark.skipif(not shutil.which("cmake"), reason="needs CMake")
@pytest.mark.parametrize(("without", "metal"), [("ON", "OFF"), ("OFF", "ON")])
def test_metal_can_be_turned_off_although_the_bindings_force_it_on(tmp_path, without, metal):
    (tmp_path / "CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.14)\n"
        'set(GGML_METAL ON CACHE BOOL "" FORCE)\n'
        "project(llama.cpp NONE)\n"
        'option(GGML_METAL "" ON)\n'
        'message("Metal is ${GGML_METAL}")\n'
    )
    include = f"-DCMAKE_PROJECT_llama.cpp_INCLUDE={ROOT}/scripts/llama-cpp-only.cmake"
    command = ["cmake", include, f"-DSDCPD_WITHOUT_METAL={without}", "."]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert f"Metal is {metal}" in done.stderr

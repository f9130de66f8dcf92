# Sourced by the scripts beside it. It names the pinned llama-cpp-python, has pip build only the
# parts of it that sdcpd loads, and holds the steps that those scripts share.
scripts=$(cd "$(dirname "$0")" && pwd)
pinned=$(grep -o 'llama-cpp-python==[0-9.]*' "$scripts/../pyproject.toml")
# LLAVA_BUILD adds libmtmd, which encodes images. For a video it would start ffmpeg.
parts="LLAVA_BUILD=ON;MTMD_VIDEO=OFF"
# Unlike CMAKE_ARGS, this variable is not split at spaces, which the path may hold.
export SKBUILD_CMAKE_DEFINE="$parts;CMAKE_PROJECT_llama.cpp_INCLUDE=$scripts/llama-cpp-only.cmake"

fail() {
    echo "$*" >&2
    exit 1
}

# Usage: missing WHAT PACKAGES
missing() { fail "Missing: $1. On Debian or Ubuntu: sudo apt install $2"; }

need_python() {
    "$1" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null ||
        missing "Python 3.11 or later as '$1' (make PYTHON=... names another)" python3
    "$1" -c 'import ensurepip, venv' 2>/dev/null || missing "Python's venv module" python3-venv
}

need_compilers() {
    ${CC:-cc} --version >/dev/null 2>&1 || missing "a C compiler" build-essential
    ${CXX:-c++} --version >/dev/null 2>&1 || missing "a C++ compiler" build-essential
}

# Usage: open_workshop PYTHON TOOL...
# Makes the folder $work, which goes when the script ends. It holds the pinned source in
# $work/source, and an environment with these tools from pip, which is put first on PATH.
open_workshop() {
    work=$(mktemp -d)
    trap 'rm -rf "$work"' EXIT
    trap 'exit 1' HUP INT TERM
    "$1" -m venv "$work/venv"
    shift
    PATH=$work/venv/bin:$PATH
    export PIP_DISABLE_PIP_VERSION_CHECK=1
    pip install --quiet "$@"
    pip download --quiet --no-deps --no-binary llama-cpp-python --dest "$work" "$pinned"
    mkdir "$work/source"
    tar xzf "$work"/llama_cpp_python-*.tar.gz -C "$work/source" --strip-components 1 --no-same-owner
    # llama.cpp uses ccache where it finds it. This lets that look past the folder's random name.
    export CCACHE_BASEDIR="$work"
}

# Usage: open_environment PYTHON VENV
# Makes VENV unless it works already. `pip` is then its own, and $libraries its folder for llama.cpp's.
open_environment() {
    environment=$2
    pip() { "$environment/bin/python" -m pip --disable-pip-version-check "$@"; }
    pip --version >/dev/null 2>&1 || "$1" -m venv --clear "$environment"
    libraries=$("$environment/bin/python" -c 'import sysconfig; print(sysconfig.get_path("platlib"))')/llama_cpp/lib
}

# A running worker keeps the file that it has loaded, where a copy over it would break that worker.
remove_gpu_modules() { rm -f "$libraries/libggml-cuda.so" "$libraries/libggml-vulkan.so"; }

#!/bin/sh
# Usage: [GPU=vulkan|none] set-up-from-wheels.sh PYTHON VENV FOLDER
# Installs what `make dist` put in FOLDER into VENV, with no compiler and no network. VENV/gpu names
# the GPU that is required, as in set-up.sh. With none required, the wheels' module is still installed.
set -eu
python=$1 venv=$2 wheels=$3
. "$(dirname "$0")/llama-cpp-build.sh"
need_python "$python"

set -- "$wheels/llama_cpp_python-${pinned#*==}"-*.whl "$wheels"/sdcpd-*.whl
[ -e "$1" ] && [ -e "$2" ] ||
    fail "$wheels lacks the wheel of sdcpd or of $pinned. Run make dist with this version of sdcpd."
"$python" -m zipfile --list "$1" | grep -q libmtmd ||
    fail "The wheels in $wheels lack llama.cpp's library for images. Run make dist with this version of sdcpd."

gpu=${GPU:-$(cat "$venv/gpu" 2>/dev/null || echo none)}
case $gpu in
none) ;;
vulkan)
    "$python" -m zipfile --list "$1" | grep -q libggml-vulkan.so ||
        fail "The wheels in $wheels cannot use a GPU. Run make dist GPU=vulkan, or install with GPU=none."
    ;;
*) fail "Wheels cannot be installed for GPU=$gpu. Name GPU=vulkan or GPU=none." ;;
esac

open_environment "$python" "$venv"
remove_gpu_modules
# Two builds can have one version, and pip would then keep the one that is there.
pip install --no-index --force-reinstall "$wheels"/*.whl
echo wheels >"$venv/llama-cpp"
[ "${GPU:-}" != none ] || remove_gpu_modules
echo "$gpu" >"$venv/gpu"

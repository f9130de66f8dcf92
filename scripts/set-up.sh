#!/bin/sh
# Usage: [GPU=cuda|metal|vulkan|none] set-up.sh PYTHON VENV PIP-ARGUMENTS...
# Names a missing prerequisite before the long build would trip over it, then installs into VENV.
# Without GPU, the environment keeps the one that it has. VENV/gpu names that, and VENV/llama-cpp the
# build of llama.cpp itself: cpu, metal or wheels.
set -eu
python=$1 venv=$2
shift 2
. "$(dirname "$0")/llama-cpp-build.sh"
need_python "$python"
need_compilers

kept=$(cat "$venv/gpu" 2>/dev/null || echo none)
gpu=${GPU:-$kept} wanted=cpu module=
case $gpu in
none) ;;
cuda | vulkan) module=$(sh "$scripts/gpu-module.sh" "$python" "$gpu") ;;
metal)
    [ "$(uname)" = Darwin ] || fail "GPU=metal needs macOS."
    wanted=metal
    ;;
*) fail "GPU must be cuda, metal, vulkan or none, not '$gpu'." ;;
esac

# Earlier releases kept no such record. They linked a GPU's code into llama.cpp, and on macOS always Metal.
if [ "$kept" = none ] && [ "$(uname)" != Darwin ]; then unrecorded=cpu; else unrecorded=linked; fi
built=$(cat "$venv/llama-cpp" 2>/dev/null || echo $unrecorded)

open_environment "$python" "$venv"
# Nor did they build the library for images.
ls "$libraries"/libmtmd.* >/dev/null 2>&1 || built=incomplete
if [ "$built" != "$wanted" ] || ! pip list --format freeze | tr _ - | grep -qx "$pinned"; then
    echo "Building llama.cpp takes about 8 minutes on two cores."
    [ "$wanted" = metal ] || SKBUILD_CMAKE_DEFINE="$SKBUILD_CMAKE_DEFINE;SDCPD_WITHOUT_METAL=ON"
    # pip keeps one wheel for a source, however that was built, so each recipe gets a cache of its
    # own. It lies where `pip cache purge` finds its wheel.
    recipe=$(echo "$wanted $parts ${CMAKE_ARGS:-}" | cat - "$scripts/llama-cpp-only.cmake" | cksum | cut -d ' ' -f 1)
    if usual=$(pip cache dir 2>/dev/null); then cache=--cache-dir=$usual/wheels/sdcpd-$recipe; else cache=--no-cache-dir; fi
    pip install --no-deps --force-reinstall "$cache" "$pinned"
fi
echo "$wanted" >"$venv/llama-cpp"

remove_gpu_modules
[ -z "$module" ] || cp "$module" "$libraries"
echo "$gpu" >"$venv/gpu"
pip install "$@"

#!/bin/sh
# Usage: [GPU=vulkan | ARCH=aarch64] dist.sh PYTHON FOLDER
# Fills FOLDER with the wheels of sdcpd and of all that it needs. They install without a compiler or
# a network on Linux with that architecture, the same Python, and a C library no older than this one.
set -eu
python=$1 out=$2
. "$(dirname "$0")/llama-cpp-build.sh"
need_python "$python"
need_compilers
. "$scripts/cross-build.sh"

case ${GPU:-none} in
none) module= ;;
vulkan) module=$(sh "$scripts/gpu-module.sh" "$python" vulkan) ;;
*) fail "Wheels can be built with GPU=vulkan or GPU=none, not '$GPU'." ;;
esac

open_workshop "$python" "auditwheel>=6,<7" patchelf wheel

# Each variant of llama.cpp's CPU code takes a minute or more to build. A processor that one of these
# would suit loses little with the next below it. numpy needs SSE4.2, and the engine never uses AMX.
spared='x64|ivybridge|piledriver|cannonlake|icelake|cooperlake|sapphirerapids'
# On Arm that leaves plain code, dot products with float16, and i8mm with SVE. Only a library that
# we do not build uses SME, whose name GCC 12 does not even know.
spared="$spared|armv8.2_1|armv8.2_3|armv8.6_2|armv9.2_1|armv9.2_2"
sed -E -i "/ggml_add_cpu_backend_variant\(($spared)[ )]/d" "$work/source/vendor/llama.cpp/ggml/src/CMakeLists.txt"

# The variants are modules, which ggml installs among its programs. The engine looks beside libllama.
variants="-DGGML_NATIVE=OFF -DGGML_BACKEND_DL=ON -DGGML_CPU_ALL_VARIANTS=ON"
variants="$variants -DCMAKE_INSTALL_BINDIR=llama_cpp/lib -DCMAKE_INSTALL_RPATH=\$ORIGIN"
echo "Building llama.cpp for every kind of processor takes about 12 minutes on two cores."
CMAKE_ARGS=$variants SKBUILD_BUILD_DIR=$work/build build_wheel --wheel-dir "$work/built" "$work/source"
build_wheel --wheel-dir "$work/built" "$scripts/.."

if [ -n "$module" ]; then
    wheel unpack --dest "$work/unpacked" "$work"/built/llama_cpp_python-*.whl
    rm "$work"/built/llama_cpp_python-*.whl
    cp "$module" "$work"/unpacked/*/llama_cpp/lib
    wheel pack --dest-dir "$work/built" "$work"/unpacked/*
fi

# This copies in OpenMP's library, which a machine without a compiler often lacks. Both wheels get
# it under one name, so a process still loads it only once. Vulkan's loader belongs with the
# machine's drivers, and where there is none the engine does without the module.
auditwheel repair --exclude libvulkan.so.1 --wheel-dir "$work/wheels" "$work"/built/*.whl
gather_dependencies "$work/wheels"
rm -rf "$out"
mv "$work/wheels" "$out"
echo "To install: pip install --no-index --find-links $out sdcpd"
echo "Or, as a service: sudo make install WHEELS=$out"

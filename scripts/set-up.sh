#!/bin/sh
# Usage: set-up.sh PYTHON VENV PIP-ARGUMENTS...
# Names a missing prerequisite before the long build would trip over it, then installs into VENV.
set -eu
python=$1 venv=$2
shift 2

missing() {
    echo "Missing: $1. On Debian or Ubuntu: sudo apt install $2" >&2
    exit 1
}

"$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null ||
    missing "Python 3.11 or later as '$python' (make PYTHON=... names another)" python3
"$python" -c 'import ensurepip, venv' 2>/dev/null || missing "Python's venv module" python3-venv
${CC:-cc} --version >/dev/null 2>&1 || missing "a C compiler" build-essential
${CXX:-c++} --version >/dev/null 2>&1 || missing "a C++ compiler" build-essential

"$venv/bin/python" -m pip --version >/dev/null 2>&1 || "$python" -m venv --clear "$venv"
if ! "$venv/bin/python" -m pip show --quiet llama-cpp-python 2>/dev/null; then
    echo "Building llama.cpp for this machine takes about 10 minutes on two cores. pip keeps the result."
fi
"$venv/bin/python" -m pip install --disable-pip-version-check "$@"

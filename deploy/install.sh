#!/bin/sh
# Builds a Python environment with fedet, Flower and ExecuTorch's runtime, and no PyTorch.
#
#   deploy/install.sh FOLDER [PACKAGE...]
#
# Run it again to upgrade. PYTHON names the interpreter, which must be 3.11 or newer.
set -eu

folder=${1:?"usage: $0 FOLDER [PACKAGE...]"}
shift
here=$(cd "$(dirname "$0")" && pwd)
python=$folder/bin/python

if [ ! -x "$python" ]; then
    "${PYTHON:=python3}" -c 'import sys; sys.exit(sys.version_info < (3, 11) or sys.maxsize < 2**32)' || {
        echo "error: $PYTHON is not a 64-bit Python 3.11 or newer. Name one with PYTHON=." >&2
        exit 1
    }
    "$PYTHON" -m venv "$folder"
fi
# pip cannot leave out a declared requirement. uv can, and Flower depends on it anyway.
if [ ! -x "$folder/bin/uv" ]; then
    # A run that failed for want of Debian's python3-venv leaves an environment with no pip.
    [ -x "$folder/bin/pip" ] || "$python" -m ensurepip --default-pip >/dev/null
    "$python" -m pip install --quiet --disable-pip-version-check uv
fi

# A SuperNode starts Python for every message, so the bytecode is compiled once, now.
add() {
    "$folder/bin/uv" pip install --quiet --python "$python" --compile-bytecode --link-mode copy "$@"
}
add --excludes - --reinstall-package fedet "$here/.." "executorch>=1.6" <"$here/excludes.txt"
# Apart, so that a package of yours gets all that it needs, even from the excluded ones.
[ $# -eq 0 ] || add "$@"
echo "Installed $("$folder/bin/fedet" --version) in $folder."

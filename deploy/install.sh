#!/bin/sh
# Builds a Python environment with fedet, Flower and ExecuTorch's runtime, and no PyTorch.
#
#   deploy/install.sh FOLDER [PACKAGE...]
#
# Run it again to upgrade or to add a package. PYTHON names the interpreter: 3.11 or newer.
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
    "$PYTHON" -m venv --without-pip "$folder"
fi

# pip cannot leave out a declared requirement, but uv can. Neither stays on the device.
tools=$(mktemp -d "$folder/tools.XXXXXX")
trap 'rm -rf "$tools"' EXIT
"$python" -m venv "$tools"
"$tools/bin/python" -m pip install --quiet --disable-pip-version-check uv

# A node may not write to its own code, so the bytecode is compiled now.
add() {
    "$tools/bin/uv" pip install --quiet --python "$python" --compile-bytecode --link-mode copy "$@"
}
add --excludes - --reinstall-package fedet --reinstall-package executorch \
    "$here/.." "executorch>=1.6" <"$here/excludes.txt"
# Apart, so that a package of yours gets all that it needs, even from the excluded ones.
[ $# -eq 0 ] || add "$@"

# These parts of ExecuTorch only export, which takes PyTorch. Its runtime links to the libraries.
packages=$("$python" -c 'import sysconfig; print(sysconfig.get_path("platlib"))')
if [ ! -d "$packages/torch" ]; then
    (
        cd "$packages/executorch"
        rm -rf data devtools examples exir extension/llm include
        find backends \( -type f ! -name '*.so*' -o -type d -empty \) -delete
    )
fi
echo "Installed $("$folder/bin/fedet" --version) in $folder."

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

[ -x "$python" ] || "${PYTHON:-python3}" -m venv "$folder"
# pip cannot leave out a declared requirement. uv can, and Flower depends on it anyway.
[ -x "$folder/bin/uv" ] || "$python" -m pip install --quiet --disable-pip-version-check uv
# A SuperNode starts Python for every message, so the bytecode is compiled once, now.
"$folder/bin/uv" pip install --quiet --python "$python" --compile-bytecode --link-mode copy \
    --excludes - --reinstall-package fedet "$here/.." "executorch>=1.6" "$@" \
    <"$here/excludes.txt"
echo "Installed $("$folder/bin/fedet" --version) in $folder."

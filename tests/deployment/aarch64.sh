#!/bin/sh
# Builds a device environment for aarch64 whose bin/python runs under qemu-user, for make test-aarch64.
#
#   tests/deployment/aarch64.sh FOLDER
#
# It needs qemu-aarch64 and micromamba. QEMU_CPU chooses the emulated core.
set -eu

mkdir -p "${1:?"usage: $0 FOLDER"}/bin"
folder=$(cd "$1" && pwd)
root=$(cd "$(dirname "$0")/../.." && pwd)

[ -d "$folder/python" ] || micromamba create --yes --quiet --prefix "$folder/python" \
    --platform linux-aarch64 --channel conda-forge python=3.11 sysroot_linux-aarch64=2.28 libstdcxx
"$root/.venv/bin/uv" pip install --quiet --target "$folder/python/lib/python3.11/site-packages" \
    --python-platform aarch64-manylinux_2_28 --python-version 3.11 \
    --excludes - --reinstall-package fedet "$root" "executorch>=1.6" <"$root/deploy/excludes.txt"

cat >"$folder/bin/python" <<END
#!/bin/sh
exec qemu-aarch64 -L "$folder/python/aarch64-conda-linux-gnu/sysroot" \\
    -E LD_LIBRARY_PATH="$folder/python/lib" "$folder/python/bin/python3.11" "\$@"
END
chmod +x "$folder/bin/python"

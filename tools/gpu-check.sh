#!/usr/bin/env bash
# Packs a folder that checks and times the CUDA backend on any Linux machine with an NVIDIA driver
# and the CUDA toolkit. Copy it there, and start its "run".
#
#   tools/gpu-check.sh [FOLDER]     (default: build/gpu-check)
set -euo pipefail

if [[ $# -gt 1 || ${1:-} == -* ]]; then
  echo "usage: tools/gpu-check.sh [FOLDER]" >&2
  exit 2
fi
root=$(cd "$(dirname "$0")/.." && pwd)
out=$(realpath -m "${1:-$root/build/gpu-check}")
cd "$root"
if [[ -n $(ls -A "$out" 2>/dev/null) && ! -e $out/bin/gpu_tests ]]; then
  echo "gpu-check: $out: holds other files; choose an empty folder" >&2
  exit 2
fi

tools/setup.sh
cmake --preset release >/dev/null
if [[ $(cmake --build --preset release --target help) != *gpu_tests* ]]; then
  echo "gpu-check: the build has no CUDA backend; put nvcc 12 or later on the PATH" >&2
  exit 4
fi
programs=(gpu_tests gpu_bench krun)
cmake --build --preset release --target "${programs[@]}" >&2

rm -rf "${out:?}"/{bin,lib,libc,data}
mkdir -p "$out"/{bin,lib,libc,data}
for program in "${programs[@]}"; do
  strip -o "$out/bin/$program" "build/bin/$program"
done
# The C library goes apart: the driver may need the other machine's, if that is newer.
ldd "$out"/bin/* | grep -o '/[^ ]*\.so[^ ]*' | sort -u | while read -r library; do
  case ${library##*/} in
    ld-linux*) cp -L "$library" "$out/libc/loader" ;;
    libc.so* | libm.so* | libdl.so* | librt.so* | libpthread.so*) cp -L "$library" "$out/libc" ;;
    *) cp -L "$library" "$out/lib" ;;
  esac
done
# The driver and cuBLAS ask for these by name, and they must be of the same version as the rest.
cp -L "$(dirname "$(ldd "$out/bin/krun" | grep -o '/[^ ]*/libc\.so[^ ]*')")"/lib{dl.so.2,rt.so.1,pthread.so.0} "$out/libc"
cp -r tests/data/{kimi-k2,kimi-k3} "$out/data"
cp tests/cuda/run "$out/run"

size=$(du -sb "$out" | cut -f1)
echo "$out: $((size / 1000000)) MB. On a machine with a GPU, start its \"run\"."
((size < 64000000))

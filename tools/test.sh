#!/usr/bin/env bash
# Builds and runs the tests. With --peers, also checks real models against other implementations.
# Their answers are kept; --refresh asks them again.
set -euo pipefail
cd "$(dirname "$0")/.."

if [[ ! $* =~ ^(--peers( --refresh)?)?$ ]]; then
  echo "usage: tools/test.sh [--peers [--refresh]]" >&2
  exit 2
fi

tools/setup.sh
cmake --preset release >/dev/null
cmake --build --preset release
ctest --preset release --parallel "$(nproc)" --progress

if [[ $# -gt 0 ]]; then
  peers=$(tests/peers/install.sh)
  OMP_NUM_THREADS=1 "$peers/bin/python" -m pytest tests/peers -n "$(nproc)" --dist loadgroup --durations 10 "${@:2}"
fi

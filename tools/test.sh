#!/usr/bin/env bash
# Builds and runs the tests. With --peers, also checks real models against other implementations.
set -euo pipefail
cd "$(dirname "$0")/.."

if [[ $# -gt 1 || ${1:---peers} != --peers ]]; then
  echo "usage: tools/test.sh [--peers]" >&2
  exit 2
fi

tools/setup.sh
cmake --preset release >/dev/null
cmake --build --preset release
ctest --preset release --parallel "$(nproc)" --progress

if [[ $# -eq 1 ]]; then
  peers=$(tests/peers/install.sh)
  "$peers/bin/python" -m pytest tests/peers
fi

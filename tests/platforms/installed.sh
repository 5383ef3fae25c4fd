#!/usr/bin/env bash
# Does the main job with installed programs, away from any checkout.
#
#   installed.sh PREFIX MODEL
set -euo pipefail
PATH=$(realpath "$1")/bin:/usr/bin:/bin
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cp -r "$2" "$scratch/model"
cd "$scratch"

kconv --version
krun --version
kconv dequant model bf16
kconv quantize model model.gguf --type Q4_K_M
kconv verify model.gguf --source model
krun compare -m model.gguf --base bf16 -c 128 --chunks 2 --max-kl 0.2
krun -m model.gguf -p "In those days the king" -n 16

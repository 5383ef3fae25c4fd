#!/usr/bin/env bash
# Builds, takes a small trained model in Kimi K2's layout through every stage, and runs what comes out.
set -euo pipefail
cd "$(dirname "$0")/.."

tools/setup.sh
cmake --preset release >/dev/null
cmake --build --preset release --target kconv krun

PATH=$PWD/build/bin:$PATH
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
ln -s "$PWD/tests/data/scribe" "$work/scribe"
ln -s "$PWD/tests/data/kimi-k3" "$work/tiny-k3"
cd "$work"

show() {
  printf '\n$ %s\n' "$*"
  "$@"
}

show kconv inspect scribe
show kconv dequant scribe bf16
show kconv quantize scribe native.gguf
show kconv quantize scribe q4_k_m.gguf --type Q4_K_M
show kconv extract scribe store

# The model writes its own text, to be calibrated on and judged by.
write() { krun -m native.gguf -p And -n 500 --temp 0.9 --seed "$1"; }
for seed in 1 2 3 4 5 6; do write "$seed"; done >calibration.txt
for seed in 7 8 9 10; do write "$seed"; done >evaluation.txt
show krun imatrix -m scribe -f calibration.txt -c 256 -o imatrix.gguf
show kconv quantize --imatrix imatrix.gguf scribe iq2_m.gguf IQ2_M
show krun imatrix -m scribe -f calibration.txt -c 256 -o covariance.gguf --covariance --probe-chunks 2
show kconv quantize scribe fitted.gguf --target-size "$(stat -c %s iq2_m.gguf)" --imatrix covariance.gguf

show kconv split q4_k_m.gguf parts.gguf --split-max-size 2M --no-tensor-first-split
show kconv edit parts.gguf --override-kv general.name=str:Scribe
show kconv merge parts.gguf merged.gguf
artifacts=(bf16 native.gguf store q4_k_m.gguf merged.gguf iq2_m.gguf fitted.gguf)
for artifact in "${artifacts[@]}"; do
  show kconv verify "$artifact" --checksums
done

show krun perplexity -m scribe -f evaluation.txt -c 256 --save-base scribe.base
show krun compare -m native.gguf --base scribe.base --max-kl 0
show krun compare -m store --base scribe.base --max-kl 0.01
show krun compare -m q4_k_m.gguf --base scribe.base --max-kl 0.1 --layers
show krun compare -m iq2_m.gguf --base scribe.base
show krun compare -m fitted.gguf --base scribe.base

printf '\nThe tiny Kimi K3 has random weights, so it is compared but not read.\n'
show kconv extract tiny-k3 k3-store
show kconv verify k3-store --checksums
show krun compare -m k3-store --base tiny-k3 -c 64 --chunks 2

printf '\nThe model learnt its English from the World English Bible. What it writes is its own.\n'
for model in scribe "${artifacts[@]}"; do
  show krun -m "$model" -p "In those days the king" -n 40 --temp 0.6 --seed 1
done

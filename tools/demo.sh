#!/usr/bin/env bash
# Builds, takes tiny models in Kimi K2's and K3's layouts through every stage, and runs what comes out.
set -euo pipefail
cd "$(dirname "$0")/.."

tools/setup.sh
cmake --preset release >/dev/null
cmake --build --preset release --target kconv krun

PATH=$PWD/build/bin:$PATH
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
ln -s "$PWD/tests/data/kimi-k2" "$work/tiny-k2"
ln -s "$PWD/tests/data/kimi-k3" "$work/tiny-k3"
cd "$work"

show() {
  printf '\n$ %s\n' "$*"
  "$@"
}

show kconv inspect tiny-k2
show kconv dequant tiny-k2 bf16
show kconv quantize tiny-k2 native.gguf --split-max-size 3M
show kconv quantize tiny-k2 q4_k_m.gguf --type Q4_K_M
show kconv quantize --allow-requantize --tensor-type 'attn_|shexp=Q6_K' native.gguf iq3_s.gguf IQ3_S
show kconv split q4_k_m.gguf parts.gguf --split-max-size 2M --no-tensor-first-split
show kconv edit parts.gguf --override-kv general.name=str:Tiny
show kconv merge parts.gguf merged.gguf
show kconv extract tiny-k2 k2-store
show kconv extract tiny-k3 k3-store
show kconv quantize tiny-k3 k3.gguf
for artifact in bf16 native.gguf q4_k_m.gguf iq3_s.gguf parts.gguf merged.gguf k2-store k3-store k3.gguf; do
  show kconv verify "$artifact" --checksums
done

printf '\nThe weights are random, so the text is nonsense. native.gguf and k3.gguf give exactly\nthe text of their sources; the others round the weights, and may part from it.\n'
for model in tiny-k2 bf16 native.gguf q4_k_m.gguf merged.gguf iq3_s.gguf k2-store tiny-k3 k3.gguf k3-store; do
  show krun -m "$model" -p Hello, -n 12
done

#!/usr/bin/env bash
# Expects another build of kconv to write the same bytes as this one, with every encoder.
#
#   same-bytes.sh FOLDER_OF_THESE_PROGRAMS OTHER_COMMAND...
set -euo pipefail
ours=$1
other=("${@:2}")
data=$(cd "$(dirname "$0")/../data" && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
count=0

# COMMAND SOURCE FLAG...
compare() {
  mkdir ours other
  "$ours/kconv" "$1" "$2" ours/out "${@:3}" &>log || { cat log && exit 1; }
  "${other[@]}" "$1" "$2" other/out "${@:3}" &>log || { cat log && exit 1; }
  diff -rq --exclude='*.kconv' ours other || { echo "other bytes from: $*" && exit 1; }
  rm -r ours other
  count=$((count + 1))
}

"${other[@]}" --version
"$ours/krun" imatrix -m "$data/scribe" -f /usr/share/common-licenses/GPL-3 -c 128 --chunks 8 \
  --covariance -o imatrix >/dev/null
types=$("$ours/kconv" --describe fish | sed -n "s/.*-l output-tensor-type -x -a '\([^']*\)'.*/\1/p")
[[ $types == *IQ1_S* ]]
for type in $types; do
  # A few tensors are enough, and an emulator is slow.
  echo "^blk\\.1\\.(attn_q_b|ffn_down_shexp)=$type" >recipe
  compare quantize "$data/scribe" --tensor-type-file recipe
  compare quantize "$data/scribe" --tensor-type-file recipe --imatrix imatrix --no-covariance
  compare quantize "$data/scribe" --tensor-type-file recipe --imatrix imatrix
done
compare quantize "$data/scribe" --imatrix imatrix --target-bpw 5.5 --tensor-type 'blk\.[02]\.=Q8_0'
for type in int8-g64 int4-g32; do compare quantize "$data/scribe" --type "$type"; done
for source in "$data"/encodings/*/; do compare dequant "$source"; done
compare quantize "$data/kimi-k3"
echo "The same bytes in $count conversions."

#!/usr/bin/env bash
# Tries the installed manual pages, completions, headers and example in the tools that they are for.
#
#   extras.sh PREFIX MODEL
set -euo pipefail
trap 'echo "extras.sh: line $LINENO failed" >&2' ERR
prefix=$(realpath "$1")
model=$(realpath "$2")
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

for name in kconv krun; do
  [[ -z $(zcat -f "$prefix/share/man/man1/$name".1* | groff -man -Tutf8 -ww -z 2>&1) ]]
done

fish_offers() {
  fish --no-config -c "source $prefix/share/fish/vendor_completions.d/${1%% *}.fish; complete -C '$1'" | cut -f1
}
# Prints what a terminal shows after a tab.
zsh_offers() {
  # shellcheck disable=SC2016 # zsh expands them
  zsh -f -c 'zmodload zsh/zpty; zpty shell zsh -f
    zpty -w shell "fpath=($1 \$fpath); autoload compinit; compinit -u -D; echo RE\"\"ADY"
    zpty -r shell text "*READY*"
    zpty -w shell "$2"$'"'\t\C-a'"'"echo GOT\"\" "
    zpty -r shell text "*GOT k*"$'"'\n'"'; print -r -- ${text##*GOT }' zsh "$prefix/share/zsh/vendor-completions" "$1"
}
while IFS='|' read -r typed expected; do
  [[ $(fish_offers "$typed") == "$expected" ]]
  [[ $(zsh_offers "$typed") == *"$expected"* ]]
done <<'END'
kconv quan|quantize
kconv quantize a b --target-s|--target-size
kconv quantize a b --type IQ2_XX|IQ2_XXS
krun perp|perplexity
krun -m a --device cu|cuda
END

cmake -S "$prefix/share/doc/kconv/examples/read_rows" -B example -DCMAKE_PREFIX_PATH="$prefix" >/dev/null
cmake --build example >/dev/null
"$prefix/bin/kconv" dequant "$model" f32 --dtype f32 >/dev/null
rows=(model.layers.1.mlp.experts.3.up_proj.weight 5 2)
[[ $(example/read_rows "$model" "${rows[@]}" | wc -w) == 512 ]]
diff <(example/read_rows "$model" "${rows[@]}") <(example/read_rows f32 "${rows[@]}")

# No installed header may need one that was left out.
(cd "$prefix/include/kconv/internal" && find . -name '*.h' -printf '#include "%P"\n') >all.cc
c++ -std=c++20 -fsyntax-only -I"$prefix/include/kconv/internal" all.cc

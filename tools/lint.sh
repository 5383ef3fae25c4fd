#!/usr/bin/env bash
# Runs clang-format and clang-tidy on all C++, ruff on Python and shellcheck on scripts.
set -euo pipefail
cd "$(dirname "$0")/.."

tools/setup.sh clang-format-19 clang-tidy-19 shellcheck git
ruff=$(tests/peers/install.sh --no-build)/bin/ruff
cmake --preset lint >/dev/null

tracked() { git ls-files -z --cached --others --exclude-standard "$@"; }

tracked '*.cc' '*.h' '*.cu' '*.cuh' '*.inc' | xargs -0 clang-format-19 --dry-run --Werror
tracked '*.sh' '*.sbatch' .ci/run 'tests/*/run' | xargs -0 shellcheck
"$ruff" check --quiet tests
"$ruff" format --quiet --check tests

# Most folders are one unit. One that passed is not linted again until its files or the linter change.
export PASSED=${XDG_CACHE_HOME:-$HOME/.cache}/kconv/tidy
mkdir -p "$PASSED"
tidy() {
  local key
  key=$({
    clang-tidy-19 --version
    cat .clang-tidy cmake/options.cmake
    g++ -std=c++20 -I. -Iapi -Itests/stand_in/include -MM -MT '' "$1" | tr -d ':\\\n' | xargs cat | sed "s|$PWD||"
  } | sha256sum) || return 1
  [[ -e $PASSED/${key%% *} ]] && return
  clang-tidy-19 -p build-lint --quiet --extra-arg={-Wno-unknown-warning-option,-Wno-error} "$1" 2>&1 |
    sed '/warnings\? generated/d' && touch "$PASSED/${key%% *}"
}
export -f tidy
# shellcheck disable=SC2016 # the inner shell expands it
sed -n 's/^ *"file": "\(.*\)",\?$/\1/p' build-lint/compile_commands.json |
  xargs -d '\n' -n 1 -P "$(nproc)" bash -o pipefail -c 'tidy "$1"' _

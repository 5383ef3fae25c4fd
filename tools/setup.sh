#!/usr/bin/env bash
# Installs the Debian or Ubuntu packages that are missing, and otherwise does nothing.
#
#   tools/setup.sh [EXTRA_PACKAGE...]
set -euo pipefail

packages=(
  g++ ccache cmake ninja-build pkg-config
  libcli11-dev libcpp-httplib-dev libfmt-dev libhwy-dev libicu-dev libisal-dev libpcre2-dev
  libsimdjson-dev libssl-dev libtbb-dev libutf8proc-dev libxxhash-dev libyaml-dev
  libbenchmark-dev libgmock-dev libgtest-dev libboost-context-dev
  "$@"
)

if ! command -v dpkg-query >/dev/null; then
  echo "setup: this is not Debian or Ubuntu; assuming the equivalents of: ${packages[*]}" >&2
  exit 0
fi

missing=()
for package in "${packages[@]}"; do
  if [[ $(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null) != installed* ]]; then
    missing+=("$package")
  fi
done
((${#missing[@]} > 0)) || exit 0

apt=(env DEBIAN_FRONTEND=noninteractive apt-get -qq -o DPkg::Lock::Timeout=300 -o Acquire::Retries=3)
((EUID == 0)) || apt=(sudo "${apt[@]}")
echo "setup: installing ${missing[*]}" >&2
"${apt[@]}" update
"${apt[@]}" install -y --no-install-recommends "${missing[@]}" >/dev/null

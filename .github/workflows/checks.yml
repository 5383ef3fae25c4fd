name: Checks

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "0 3 * * 1"

permissions:
  contents: read

jobs:
  check:
    name: ${{ matrix.command }}
    runs-on: ubuntu-24.04
    timeout-minutes: 120
    container:
      image: debian:12
      options: --privileged # the fresh root has mounts of its own
    strategy:
      fail-fast: false
      matrix:
        command:
          - .ci/run
          - tests/platforms/run sanitize
          - tests/platforms/run fresh
          - tests/platforms/run clang
          - tests/platforms/run newest
          - tests/platforms/run aarch64
          - tests/platforms/run threads
          - tests/platforms/run cuda
    env:
      # The weekly run asks the peers again.
      PYTEST_ADDOPTS: ${{ github.event_name == 'schedule' && '--refresh' || '' }}
    steps:
      - run: apt-get update && apt-get install -y --no-install-recommends bzip2 ca-certificates git
      - uses: actions/checkout@v4
      - run: git config --global --add safe.directory '*'
      - uses: mamba-org/setup-micromamba@v2
      - uses: actions/cache@v4
        with:
          path: |
            ~/.cache/ccache
            ~/.cache/huggingface
            ~/.cache/kconv/peers
            ~/.cache/kconv/tidy
          key: ${{ matrix.command }}-${{ github.sha }}
          restore-keys: ${{ matrix.command }}-
      - run: ${{ matrix.command }}

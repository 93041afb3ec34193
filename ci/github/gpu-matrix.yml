# Copy to .github/workflows/. Needs runners labelled h100 and b200, or their labels in the
# repository variables KVGUARD_RUNNER_H100 and KVGUARD_RUNNER_B200.
name: kvguard GPU matrix

on:
  push:
    branches: [main]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  real:
    runs-on: ${{ vars[format('KVGUARD_RUNNER_{0}', matrix.gpu)] || matrix.gpu }}
    timeout-minutes: 720
    strategy:
      fail-fast: false
      matrix:
        gpu: [h100, b200]
        shard: [1, 2, 3, 4]
    steps:
      - uses: actions/checkout@v4
      - uses: astral-sh/setup-uv@v6
        with:
          python-version: "3.12"
      - run: ci/run-suite ${{ matrix.gpu }} --kvguard-device real --kvguard-shard ${{ matrix.shard }}/4
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: shard-${{ matrix.gpu }}-${{ matrix.shard }}
          path: kvguard-report

  merge:
    needs: real
    if: ${{ !cancelled() }}
    runs-on: ubuntu-latest
    strategy:
      fail-fast: false
      matrix:
        gpu: [h100, b200]
    steps:
      - uses: actions/checkout@v4
      - uses: astral-sh/setup-uv@v6
        with:
          python-version: "3.12"
      - uses: actions/download-artifact@v4
        with:
          pattern: shard-${{ matrix.gpu }}-*
          path: shards
      - run: ci/merge-reports merged shards/*
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: kvguard-${{ matrix.gpu }}
          path: merged

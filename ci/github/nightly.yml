# Copy to .github/workflows/. Cases take a real GPU where the runner has a matching one.
name: kvguard nightly

on:
  schedule:
    - cron: "17 2 * * *"
  workflow_dispatch:
    inputs:
      suite:
        description: A shipped suite, or a file
        default: nightly
      releases:
        description: vLLM releases, as a JSON list
        default: '["pinned", "newest"]'
      runner:
        description: The label of the runners to use
        default: ubuntu-latest

permissions:
  contents: read

jobs:
  shard:
    runs-on: ${{ inputs.runner || 'ubuntu-latest' }}
    timeout-minutes: 360
    strategy:
      fail-fast: false
      matrix:
        vllm: ${{ fromJSON(inputs.releases || '["pinned", "newest"]') }}
        shard: [1, 2, 3, 4, 5, 6, 7, 8]
    env:
      KVGUARD_VLLM: ${{ matrix.vllm }}
      SUITE: ${{ inputs.suite || 'nightly' }}
    steps:
      - uses: actions/checkout@v4
      - uses: astral-sh/setup-uv@v6
        with:
          python-version: "3.12"
          enable-cache: false
      # Every shard of a run needs the same seed, and every night another.
      - run: ci/run-suite "$SUITE" --kvguard-shard ${{ matrix.shard }}/8 --kvguard-seed "$GITHUB_RUN_NUMBER" -n 2
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: shard-${{ matrix.vllm }}-${{ matrix.shard }}
          path: kvguard-report

  merge:
    needs: shard
    if: ${{ !cancelled() }}
    runs-on: ubuntu-latest
    strategy:
      fail-fast: false
      matrix:
        vllm: ${{ fromJSON(inputs.releases || '["pinned", "newest"]') }}
    steps:
      - uses: actions/checkout@v4
      - uses: astral-sh/setup-uv@v6
        with:
          python-version: "3.12"
      - uses: actions/download-artifact@v4
        with:
          pattern: shard-${{ matrix.vllm }}-*
          path: shards
      - run: ci/merge-reports merged shards/*
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: kvguard-nightly-${{ matrix.vllm }}
          path: merged

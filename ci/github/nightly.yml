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

# Repository variables, for a copy of ci/ outside kvguard's own checkout.
env:
  KVGUARD_SOURCE: ${{ vars.KVGUARD_SOURCE }}
  KVGUARD_VLLM: ${{ vars.KVGUARD_VLLM }}
  KVGUARD_INSTALL: ${{ vars.KVGUARD_INSTALL }}

concurrency:
  group: kvguard-nightly-${{ github.ref }}
  cancel-in-progress: false

jobs:
  # Shards merge only if they ran on one vLLM, and a release may come out between them.
  resolve:
    runs-on: ubuntu-latest
    outputs:
      releases: ${{ steps.resolve.outputs.releases }}
    env:
      RELEASES: ${{ inputs.releases || '["pinned", "newest"]' }}
    steps:
      - uses: actions/checkout@v4
      - uses: astral-sh/setup-uv@v6
        with:
          python-version: "3.12"
          enable-cache: false
      - id: resolve
        shell: bash # for pipefail
        run: |
          releases=$(jq -r '.[]' <<<"$RELEASES" | xargs -n 1 ci/resolve-release | jq -Rnc '[inputs] | unique')
          echo "releases=$releases" >>"$GITHUB_OUTPUT"

  shard:
    needs: resolve
    runs-on: ${{ inputs.runner || 'ubuntu-latest' }}
    timeout-minutes: 360
    strategy:
      fail-fast: false
      matrix:
        vllm: ${{ fromJSON(needs.resolve.outputs.releases) }}
        shard: [1, 2, 3, 4, 5, 6, 7, 8]
    env:
      KVGUARD_VLLM: ${{ matrix.vllm }}
      SUITE: ${{ inputs.suite || 'nightly' }}
    steps:
      - name: Make room for vLLM, which takes most of a hosted runner's disk
        if: runner.environment == 'github-hosted'
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - uses: actions/checkout@v4
      - uses: astral-sh/setup-uv@v6
        with:
          python-version: "3.12"
          enable-cache: false
      # A saved cache never changes, so each run saves its own, and starts from the newest that it may read.
      - uses: actions/cache@v4
        with:
          path: ~/.cache/kvguard/kernels-*
          key: kvguard-kernels-${{ matrix.vllm }}-${{ matrix.shard }}-${{ github.run_id }}
          restore-keys: |
            kvguard-kernels-${{ matrix.vllm }}-${{ matrix.shard }}-
            kvguard-kernels-
      - name: Install your own vLLM
        if: matrix.vllm == 'pinned' || matrix.vllm == 'installed'
        run: bash -ec "$KVGUARD_INSTALL"
      - run: if nvidia-smi -L 2>/dev/null; then ci/prepare-gpu "$SUITE" --device auto --allow-partial; fi
      # Every shard of a run needs the same seed, and every night another.
      - run: ci/run-suite "$SUITE" --kvguard-shard ${{ matrix.shard }}/8 --kvguard-seed "$GITHUB_RUN_NUMBER" -n 2
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: shard-${{ matrix.vllm }}-${{ matrix.shard }}
          path: kvguard-report

  merge:
    needs: [resolve, shard]
    if: ${{ !cancelled() && needs.resolve.result == 'success' }}
    runs-on: ubuntu-latest
    strategy:
      fail-fast: false
      matrix:
        vllm: ${{ fromJSON(needs.resolve.outputs.releases) }}
    steps:
      - uses: actions/checkout@v4
      - uses: astral-sh/setup-uv@v6
        with:
          python-version: "3.12"
          enable-cache: false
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

  hunt:
    runs-on: ubuntu-latest
    timeout-minutes: 180
    steps:
      - name: Make room for vLLM, which takes most of a hosted runner's disk
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - uses: actions/checkout@v4
      - uses: astral-sh/setup-uv@v6
        with:
          python-version: "3.12"
          enable-cache: false
      - uses: actions/cache/restore@v4
        with:
          path: hunt/corpus
          key: kvguard-corpus-${{ github.run_id }}
          restore-keys: kvguard-corpus-
      - name: Install your own vLLM
        run: bash -ec "$KVGUARD_INSTALL"
      - run: ci/hunt hunt --minutes 120 --seed "$GITHUB_RUN_NUMBER"
      # actions/cache alone would drop the corpus of a hunt that found something.
      - uses: actions/cache/save@v4
        if: always()
        with:
          path: hunt/corpus
          key: kvguard-corpus-${{ github.run_id }}
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: kvguard-finds
          path: hunt/finds

# Copy to .github/workflows/. Runs on the virtual GPU, so a CPU runner is enough.
name: kvguard pull request

on:
  pull_request:

permissions:
  contents: read

# Repository variables, for a copy of ci/ outside kvguard's own checkout.
env:
  KVGUARD_SOURCE: ${{ vars.KVGUARD_SOURCE }}
  KVGUARD_VLLM: ${{ vars.KVGUARD_VLLM }}
  KVGUARD_INSTALL: ${{ vars.KVGUARD_INSTALL }}

concurrency:
  group: kvguard-${{ github.ref }}
  cancel-in-progress: true

jobs:
  virtual:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        suite: [smoke, regressions, pull-request]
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
          key: kvguard-kernels-${{ matrix.suite }}-${{ github.run_id }}
          restore-keys: |
            kvguard-kernels-${{ matrix.suite }}-
            kvguard-kernels-
      - name: Install your own vLLM
        run: bash -ec "$KVGUARD_INSTALL"
      # In a fork it is the pull request that must be checked, whichever vLLM is installed.
      - run: |
          if [ -f vllm/__init__.py ]; then set -- --kvguard-vllm=.; fi
          ci/run-suite ${{ matrix.suite }} --kvguard-device virtual -n 2 "$@"
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: kvguard-${{ matrix.suite }}
          path: kvguard-report

# Copy to .github/workflows/. Runs on the virtual GPU, so a CPU runner is enough.
name: kvguard pull request

on:
  pull_request:

permissions:
  contents: read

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
        suite: [smoke, regressions]
    steps:
      - uses: actions/checkout@v4
      - uses: astral-sh/setup-uv@v6
        with:
          python-version: "3.12"
          enable-cache: false
      - run: ci/run-suite ${{ matrix.suite }} --kvguard-device virtual -n 2
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: kvguard-${{ matrix.suite }}
          path: kvguard-report

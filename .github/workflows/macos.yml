# A real Mac, for the other workflows. Untried: it has never run. A hosted runner may have no usable GPU, so
# its failure does not fail the run.
name: macOS
on:
  workflow_call:
permissions:
  contents: read

jobs:
  macos:
    runs-on: macos-latest
    timeout-minutes: 60
    continue-on-error: true
    strategy:
      fail-fast: false
      matrix:
        target: [demo, test]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Give the demo the torch that a Mac owner gets today
        if: matrix.target == 'demo'
        run: python3 -m pip install torch
      - run: make ${{ matrix.target }}
      - name: Hold that torch to the table of facts
        if: matrix.target == 'demo' && !cancelled()
        run: .venvs/demo/bin/hf-anydevice conformance run --suite runtime --out conformance-results/runtime
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: conformance-results-${{ matrix.target }}
          path: conformance-results

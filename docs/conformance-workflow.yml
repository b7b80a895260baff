# In a fork of hf-anydevice, copy this to .github/workflows/conformance.yml, and set
# Settings > Pages > Source to "GitHub Actions".
# It needs a self-hosted runner with your device, whose `python` has your build of torch and its plug-in.
name: conformance

on:
  workflow_dispatch:
  schedule:
    - cron: "0 3 * * 1"

permissions:
  contents: read

jobs:
  run:
    runs-on: self-hosted
    timeout-minutes: 240
    # For a plug-in that must be named:
    # env:
    #   HF_ANYDEVICE_DEVICE: vulkan
    strategy:
      fail-fast: false
      max-parallel: 1
      matrix:
        include:
          - { line: newest, packages: --upgrade transformers accelerate }
          - { line: v4, packages: transformers==4.57.6 accelerate==1.10.1 }
    steps:
      - uses: actions/checkout@v4
      - name: Install beside the machine's torch
        run: |
          python -m venv --system-site-packages .venv
          .venv/bin/pip install ".[conformance]" ${{ matrix.packages }}
      - name: Run every suite
        # Add `--known-failures known-failures.toml` once you keep a list.
        run: .venv/bin/hf-anydevice conformance run --suite all --out results/${{ matrix.line }}
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: results-${{ matrix.line }}
          path: results/${{ matrix.line }}/*.json

  publish:
    needs: run
    if: ${{ !cancelled() }}
    runs-on: ubuntu-latest
    permissions:
      pages: write
      id-token: write
    environment: github-pages
    steps:
      - uses: actions/checkout@v4
      - uses: actions/download-artifact@v4
        with:
          pattern: results-*
          path: results
          merge-multiple: true
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - name: Build the dashboard, which needs no torch
        run: |
          pip install . jinja2 msgspec snowballstemmer
          hf-anydevice conformance report results --out site
      - uses: actions/upload-pages-artifact@v3
        with:
          path: site
      - uses: actions/deploy-pages@v4

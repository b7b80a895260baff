# Untried: this workflow has never run on GitHub. The Linux commands are run on other machines; nothing in the
# macOS job has run on a Mac, and a hosted runner may have no usable GPU.
name: CI
on:
  push:
    branches: [main]
  pull_request:
permissions:
  contents: read

jobs:
  linux:
    # Debian, because Ubuntu's chromium is a snap.
    runs-on: ubuntu-latest
    container: python:3.11-bookworm
    steps:
      - uses: actions/checkout@v4
      - run: .ci/run

  releases:
    strategy:
      fail-fast: false
      matrix:
        environment: [line-m, line-o, torch24, torch214, torchnewest]
    uses: ./.github/workflows/tox.yml
    with:
      environment: ${{ matrix.environment }}

  macos:
    uses: ./.github/workflows/macos.yml

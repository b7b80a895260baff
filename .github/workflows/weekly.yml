# Finds what upstream's newest releases break, and runs the long tests. Untried: it has never run on GitHub.
name: Weekly
on:
  schedule:
    - cron: "17 4 * * 1"
  workflow_dispatch:
permissions:
  contents: read

jobs:
  linux:
    strategy:
      fail-fast: false
      matrix:
        environment: [newest, torchnewest, neighbours, slow, installing, patches, kernels]
    uses: ./.github/workflows/tox.yml
    with:
      environment: ${{ matrix.environment }}

  macos:
    uses: ./.github/workflows/macos.yml

# One tox environment, for the other workflows. Untried: it has never run on GitHub.
name: tox
on:
  workflow_call:
    inputs:
      environment:
        required: true
        type: string
permissions:
  contents: read

jobs:
  tox:
    runs-on: ubuntu-latest
    timeout-minutes: 120
    env:
      ENVIRONMENT: ${{ inputs.environment }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Take the small CPU build of torch, except where PyPI's default build is under test
        if: inputs.environment != 'torchnewest'
        run: echo PIP_EXTRA_INDEX_URL=https://download.pytorch.org/whl/cpu >> "$GITHUB_ENV"
      - name: Install a software Vulkan driver for the long tests
        if: inputs.environment == 'slow'
        run: sudo apt-get update && sudo apt-get install --yes libvulkan1 mesa-vulkan-drivers
      - run: python -m pip install tox
      - run: tox -e "$ENVIRONMENT"

# Publishes the dashboard of results/. Set Settings > Pages > Source to "GitHub Actions".
# Untried: it has never run on GitHub.
name: Dashboard
on:
  push:
    branches: [main]
    paths: ["results/**", "conformance/**", ".github/workflows/dashboard.yml"]
  pull_request:
    paths: ["results/**"]
  workflow_dispatch:
permissions:
  contents: read
concurrency: dashboard-${{ github.ref }}

jobs:
  build:
    runs-on: ubuntu-latest
    outputs:
      is-built: ${{ steps.report.outcome == 'success' }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - id: report
        name: Build the page, which needs no torch
        if: hashFiles('results/*/*.json') != ''
        run: |
          pip install . jinja2 msgspec snowballstemmer
          hf-anydevice conformance report results --out site
      - uses: actions/upload-pages-artifact@v3
        if: steps.report.outcome == 'success'
        with:
          path: site

  publish:
    needs: build
    if: needs.build.outputs.is-built == 'true' && github.ref == 'refs/heads/main'
    runs-on: ubuntu-latest
    permissions:
      pages: write
      id-token: write
    environment: github-pages
    steps:
      - uses: actions/deploy-pages@v4

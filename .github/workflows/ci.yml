name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    name: ${{ matrix.targets }}, Python ${{ matrix.python }}
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        python: ["3.11"]
        targets: [lint, docs, unit, notebooks, browser, oldest]
        include:
          - { python: "3.10", targets: unit }
          - { python: "3.13", targets: unit }
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - uses: actions/setup-python@v7
        with:
          python-version: ${{ matrix.python }}
          cache: pip
          cache-dependency-path: constraints.txt
      - if: matrix.targets == 'oldest'
        uses: mamba-org/setup-micromamba@v2
      - run: .ci/run ${{ matrix.targets }}
        env:
          # PyPI's torch brings several gigabytes of CUDA libraries that the runner cannot use.
          TORCH_INDEX: https://download.pytorch.org/whl/cpu

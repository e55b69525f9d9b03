name: CI

on:
  push:
    branches: [main]
  pull_request:
  workflow_call:

permissions:
  contents: read

jobs:
  check:
    strategy:
      matrix:
        tests: [not exhaustive, exhaustive]
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version-file: .python-version
      - run: .ci/run
        env:
          PYTEST_ADDOPTS: -m "${{ matrix.tests }}"
          UV_TORCH_BACKEND: cpu # which spares the runner several gigabytes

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
    runs-on: ubuntu-latest
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        torch: ["2.11.0", "2.13.0"]
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: .ci/run
        env:
          TORCH_VERSION: ${{ matrix.torch }}
          # torch's CPU builds, which spare the runner several gigabytes.
          PIP_FIND_LINKS: https://download.pytorch.org/whl/cpu/torch/

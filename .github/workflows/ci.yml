name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  check:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11" # the oldest supported, and one for which the oldest dependencies have wheels
      - run: .ci/run
        env:
          PIP_NO_CACHE_DIR: "1" # torch's wheels would fill the runner's disk

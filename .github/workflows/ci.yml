# The checks of .ci/run, side by side, and the default tests on the later Pythons.
name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  nox:
    name: ${{ matrix.command }}
    runs-on: ubuntu-24.04  # it has Google Chrome, for the browser tests
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        include:
          - {python: "3.11", command: nox}
          - {python: "3.11", command: nox -s interop, needs: node}
          - {python: "3.11", command: nox -s cluster, needs: micromamba}
          - {python: "3.11", command: nox -s coverage oldest}
          - {python: "3.12", command: nox -s pythons-3.12}
          - {python: "3.13", command: nox -s pythons-3.13}
          - {python: "3.14", command: nox -s pythons-3.14}
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - if: matrix.needs == 'node'
        uses: actions/setup-node@v5
        with:
          node-version: 22
      - if: matrix.needs == 'micromamba'
        uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - run: python -m pip install "nox[uv]"
      - run: ${{ matrix.command }}

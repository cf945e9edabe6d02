# Builds wheels, tries each, and keeps them with the run. It publishes nothing.
name: Wheels

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  # The settings are under tool.cibuildwheel in pyproject.toml.
  cpu:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-24.04, ubuntu-24.04-arm, macos-15]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v5
      - run: pipx run cibuildwheel --output-dir dist
      - uses: actions/upload-artifact@v4
        with:
          name: wheels-${{ matrix.os }}
          path: dist/*.whl

  # An old Ubuntu, so that the wheel loads on hosted notebooks, and a CUDA that old drivers take.
  cuda:
    strategy:
      fail-fast: false
      matrix:
        python: ["3.10", "3.11", "3.12", "3.13"]
    runs-on: ubuntu-24.04
    container: nvidia/cuda:12.4.1-devel-ubuntu22.04
    timeout-minutes: 120
    env:
      WKVLAB_GPU: cuda
      CXX: g++-12
      CUDAHOSTCXX: g++-12
    steps:
      - run: apt-get update && apt-get install --yes g++-12 git
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - run: make wheel
      - uses: actions/upload-artifact@v4
        with:
          name: wheel-cuda-${{ matrix.python }}
          path: dist/*.whl

# This workflow passes actionlint, but has never run. Only its Linux x86-64 commands have, outside GitHub.
name: Test

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "0 5 * * 1" # the newest releases change without any commit here

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  all:
    name: make test-all
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
          cache: pip
      - run: .ci/run

  versions:
    name: ${{ matrix.environment }} on ${{ matrix.os }}
    runs-on: ${{ matrix.os }}
    timeout-minutes: 45
    strategy:
      fail-fast: false
      # llvmlite has no wheel for Intel Macs, and on Windows for Arm none for the Pythons of the three environments.
      matrix:
        os: [ubuntu-24.04, ubuntu-24.04-arm, macos-15, windows-2025]
        environment: [oldest, newest, free-threaded]
        include:
          - os: windows-11-arm
            environment: core
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.13"
      - name: Install a software WebGPU adapter
        if: runner.os == 'Linux' && matrix.environment != 'free-threaded'
        run: sudo apt-get update && sudo apt-get install --yes libvulkan1 mesa-vulkan-drivers
      - name: Put MSVC on the path, for Inductor
        if: runner.os == 'Windows' && runner.arch == 'X64'
        uses: ilammy/msvc-dev-cmd@v1
      - run: python -m pip install uv
      - run: python tools/test_versions.py ${{ matrix.environment }}

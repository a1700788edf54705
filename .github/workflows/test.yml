# The runners have no real GPU: Linux uses Mesa's software Vulkan, macOS a virtual Metal device, and Windows the
# software adapter of DirectX 12. GitHub sets CI, with which the GPU tests fail if there is no adapter.
name: Test

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

env:
  CARGO_INCREMENTAL: 0
  CARGO_TARGET_DIR: ${{ github.workspace }}/target
  RUSTUP_TOOLCHAIN: "1.95"

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-24.04, macos-15, windows-2025]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v5
      - uses: erlef/setup-beam@v1
        with:
          otp-version: "28"
          elixir-version: "1.19"
      - run: rustup toolchain install ${{ env.RUSTUP_TOOLCHAIN }} --profile minimal --component clippy,rustfmt
      - uses: actions/cache@v4
        with:
          path: |
            ~/.cargo/registry
            target
          key: cargo-${{ matrix.os }}-${{ env.RUSTUP_TOOLCHAIN }}-${{ hashFiles('Cargo.lock', 'Cargo.toml') }}

      - name: Install Vulkan, valgrind and a compiler for Arm
        if: runner.os == 'Linux'
        run: |
          sudo apt-get update
          sudo apt-get install --yes --no-install-recommends \
            mesa-vulkan-drivers libvulkan-dev valgrind gcc-aarch64-linux-gnu libc6-dev-arm64-cross
          rustup target add aarch64-unknown-linux-gnu

      # Without this step, a failure to reach Hex would only make the scripts leave out the tests of Nx.
      - run: mix deps.get

      - run: make test
        if: runner.os != 'Windows'
      - run: make lint
        if: ${{ !cancelled() && runner.os == 'Linux' }}

      # The scripts and the C tests need a Unix.
      - run: cargo test --release --workspace --no-fail-fast
        if: runner.os == 'Windows'
      - run: mix test
        if: ${{ !cancelled() && runner.os == 'Windows' }}

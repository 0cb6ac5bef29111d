name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  checks:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v5
        # The upgrade suite builds the first release from history.
        with: {fetch-depth: 0}
      - uses: mamba-org/setup-micromamba@v2
      - run: rustup toolchain install stable --profile minimal --component clippy,rustfmt
      # The lab's node needs root.
      - run: sudo --preserve-env env "PATH=$PATH" "HOME=$HOME" .ci/run

name: CI

on:
  push:
    branches: [main]
  pull_request:
  workflow_call:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@93cb6efe18208431cddfb8368fd83d5badbf9bfd # v5
        with:
          persist-credentials: false
          # The tests build the last release, to open its records.
          fetch-depth: 0
      - uses: ./.github/actions/prepare
      - run: .ci/run

  action:
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@93cb6efe18208431cddfb8368fd83d5badbf9bfd # v5
        with:
          persist-credentials: false
      - run: packaging/check
      # AppArmor's restriction is still on here, so this also tries the package's profile.
      - uses: ./
      - run: awf -- 'echo sandboxed >result' && grep sandboxed result

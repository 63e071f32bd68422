name: Test Firecracker

on:
  workflow_dispatch:
    inputs:
      run_live_kvm:
        description: Also run the live cases on KVM
        type: boolean
        default: true
  pull_request:
    types: [opened, synchronize, reopened, labeled]

permissions: {}

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  firecracker:
    uses: ./.github/workflows/microvm.yml
    permissions:
      contents: read
      id-token: write
      attestations: write
    with:
      runtime: firecracker
      live: ${{ inputs.run_live_kvm || contains(github.event.pull_request.labels.*.name, 'firecracker-kvm') }}

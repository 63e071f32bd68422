name: Test Cloud Hypervisor

on:
  workflow_dispatch:
    inputs:
      run_live_kvm:
        description: Also run the live cases on KVM
        type: boolean
        default: true
  pull_request:
    types: [opened, synchronize, reopened, labeled]
    paths:
      - guest/**
      - crates/awf-bundle/**
      - crates/awf-changes/**
      - crates/awf-files/**
      - crates/awf-protocol/**
      - crates/awf-runtime/**
      - crates/awf-supervisor/**
      - crates/awf-sys/**
      - crates/awf-testkit/**
      - crates/awf/src/options/vm.rs
      - crates/awf/src/run/**
      - crates/awf/tests/world/**
      - docs/cloud-hypervisor.md
      - scripts/**
      - .github/actions/**
      - .github/workflows/microvm.yml
      - .github/workflows/test-cloud-hypervisor.yml

permissions: {}

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  cloud-hypervisor:
    uses: ./.github/workflows/microvm.yml
    permissions:
      contents: read
      id-token: write
      attestations: write
    with:
      runtime: cloud-hypervisor
      live: ${{ inputs.run_live_kvm || contains(github.event.pull_request.labels.*.name, 'cloud-hypervisor-kvm') }}

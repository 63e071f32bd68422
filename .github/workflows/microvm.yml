# The jobs of test-firecracker.yml and test-cloud-hypervisor.yml.
name: MicroVM

on:
  workflow_call:
    inputs:
      runtime:
        type: string
        required: true
      live:
        type: boolean
        required: true

defaults:
  run:
    shell: bash

env:
  RUNTIME: ${{ inputs.runtime }}
  BUNDLE: release/${{ inputs.runtime }}-test-x86_64
  ARCHIVE: awf-${{ inputs.runtime }}-test-x86_64.tar.gz

jobs:
  build-test-artifacts:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    permissions:
      contents: read
      id-token: write
      attestations: write
    steps:
      - uses: actions/checkout@93cb6efe18208431cddfb8368fd83d5badbf9bfd # v5
        with:
          persist-credentials: false
      - uses: ./.github/actions/prepare
      - name: Build and verify the bundle
        run: |
          . scripts/common.sh
          need_listed ../packaging/bundle-packages.txt
          scripts/awf bundle build "$BUNDLE" --with "$RUNTIME"
          scripts/awf bundle verify "$BUNDLE"
          archive "$RUNNER_TEMP/$ARCHIVE" -C "$BUNDLE" .
          mv "$RUNNER_TEMP/$ARCHIVE" "$BUNDLE"
      # A pull request from a fork or from Dependabot gets no token to sign with.
      - if: ${{ !github.event.pull_request.head.repo.fork && github.actor != 'dependabot[bot]' }}
        uses: actions/attest-build-provenance@977bb373ede98d70efdf65b84cb5f73e068dcc2a # v3
        with:
          subject-path: ${{ env.BUNDLE }}/*
      - uses: actions/upload-artifact@330a01c490aca151604b8cf639adc76d48f6c5d4 # v5
        with:
          name: ${{ inputs.runtime }}-test-x86_64
          path: ${{ env.BUNDLE }}
          if-no-files-found: error
          retention-days: 7

  live-kvm:
    if: inputs.live
    needs: build-test-artifacts
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    permissions:
      contents: read
    env:
      # The stand-in for a provider's key, here and in the smoke cases.
      SENTINEL: awf-real-secret-do-not-expose
    steps:
      - uses: actions/checkout@93cb6efe18208431cddfb8368fd83d5badbf9bfd # v5
        with:
          persist-credentials: false
      - uses: ./.github/actions/prepare
      - uses: actions/download-artifact@018cc2cf5baa6db3ef3c5f8a56943fffe632ef53 # v6
        with:
          name: ${{ inputs.runtime }}-test-x86_64
          path: ${{ env.BUNDLE }}
      # An artifact loses its files' modes, and the archive in it does not.
      - name: Unpack and check the bundle
        run: |
          mkdir "$RUNNER_TEMP"/{bundle,diagnostics}
          tar -xf "$BUNDLE/$ARCHIVE" -C "$RUNNER_TEMP/bundle"
          cd "$RUNNER_TEMP/bundle"
          sha256sum --check --strict SHA256SUMS
      - name: Build AWF
        run: |
          . scripts/common.sh
          need_listed packages.txt
          scripts/awf --version
          sudo install "$CARGO_TARGET_DIR/release/awf" /usr/bin/awf
      - name: Host preflight
        run: |
          sudo -E awf setup "$RUNTIME" --bundle "$RUNNER_TEMP/bundle"
          sudo -E awf doctor "$RUNTIME" | tee "$RUNNER_TEMP/diagnostics/doctor.log"
      - name: Boot the bundle with diagnostics
        run: |
          logs=$RUNNER_TEMP/diagnostics
          OPENAI_API_KEY=$SENTINEL sudo -E awf --container-runtime "$RUNTIME" --diagnostic-logs \
            --audit-dir "$logs/audit" --proxy-logs-dir "$logs/proxy-logs" -- env \
            2>"$logs/stderr.log" | tee "$logs/stdout.log"
      - name: Live cases
        env:
          AWF_TEST_VMM_DIR: ${{ runner.temp }}/bundle
          AWF_TEST_REQUIRE_ALL: "1"
        run: bash scripts/test "$RUNTIME::" 2>&1 | tee "$RUNNER_TEMP/diagnostics/cases.log"
      - name: Scan the diagnostics for the secret
        id: scan
        if: always()
        run: |
          sudo chown -R "$(id -u)" "$RUNNER_TEMP/diagnostics"
          grep -rlF "$SENTINEL" "$RUNNER_TEMP/diagnostics" && found=0 || found=$?
          [ "$found" = 1 ] || { echo "::error::The diagnostics hold the secret, or cannot be read"; exit 1; }
      - if: always() && steps.scan.outcome == 'success'
        uses: actions/upload-artifact@330a01c490aca151604b8cf639adc76d48f6c5d4 # v5
        with:
          name: ${{ inputs.runtime }}-diagnostics
          path: ${{ runner.temp }}/diagnostics
          retention-days: 7
      - name: Clean up, and fail on residue
        if: always()
        run: |
          [ ! -x /usr/bin/awf ] || sudo -E awf clean
          residue=$(
            ip netns list | grep '^awffc-' || true
            find /sys/fs/cgroup -mindepth 2 -maxdepth 2 -type d -path "*/awf-$RUNTIME/*"
            pgrep -lx "${RUNTIME:0:15}" || true
          )
          [ -z "$residue" ] || { echo "::error::Left behind:"; echo "$residue"; exit 1; }

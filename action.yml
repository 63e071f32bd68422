name: Set up AWF
description: Installs the Agentic Workflow Firewall, sets up one runtime, and checks that it works.
branding:
  icon: shield
  color: green

inputs:
  runtime:
    description: namespace, gvisor, firecracker, cloud-hypervisor or qemu
    default: namespace
  version:
    description: >-
      The release to install, such as v0.1.0. The default is the release that the action's own ref
      names or, for a branch or a commit, a build of that source.
    default: ""
  bundle:
    description: A directory with a guest bundle to import. The default is to build one, and cache its kernel.
    default: ""
  token:
    description: Reads the release and its attestation
    default: ${{ github.token }}

outputs:
  version:
    description: The installed version
    value: ${{ steps.install.outputs.version }}

runs:
  using: composite
  steps:
    - id: install
      shell: bash
      env:
        RUNTIME: ${{ inputs.runtime }}
        VERSION: ${{ inputs.version }}
        ACTION_REF: ${{ github.action_ref }}
        GH_REPO: ${{ github.action_repository || github.repository }}
        GH_TOKEN: ${{ inputs.token }}
      run: '"$GITHUB_ACTION_PATH/packaging/action" install'
    - id: kernel
      if: steps.install.outputs.kernel-key && !inputs.bundle
      uses: actions/cache/restore@0057852bfaa89a56745cba8c7296529d2fc39830 # v4
      with:
        path: ${{ steps.install.outputs.kernel-path }}
        key: ${{ steps.install.outputs.kernel-key }}
    - shell: bash
      env:
        RUNTIME: ${{ inputs.runtime }}
        BUNDLE: ${{ inputs.bundle }}
      run: '"$GITHUB_ACTION_PATH/packaging/action" setup'
    # Saved now, before any agent has run.
    - if: steps.kernel.outcome == 'success' && steps.kernel.outputs.cache-hit != 'true'
      uses: actions/cache/save@0057852bfaa89a56745cba8c7296529d2fc39830 # v4
      with:
        path: ${{ steps.install.outputs.kernel-path }}
        key: ${{ steps.install.outputs.kernel-key }}

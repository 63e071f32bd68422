name: Prepare the runner
description: Installs the Rust version that Cargo.toml names and Node.js 26, and restores built guest kernels.
runs:
  using: composite
  steps:
    - shell: bash
      run: |
        version=$(sed -n 's/^rust-version = "\(.*\)"/\1/p' Cargo.toml)
        rustup toolchain install "$version" --profile minimal --component clippy,rustfmt
        {
          echo "RUSTUP_TOOLCHAIN=$version"
          echo "CARGO_TARGET_DIR=$RUNNER_TEMP/target"
          echo "XDG_CACHE_HOME=$HOME/.cache"
        } >>"$GITHUB_ENV"
        # Made now, so that it is not root's.
        mkdir -p ~/.cache/awf
    # The test world has a PATH of its own, on which this directory comes first.
    - shell: bash
      run: |
        npm install --prefix "$RUNNER_TEMP/node" --no-audit --no-fund node@26
        sudo install "$RUNNER_TEMP/node/node_modules/node/bin/node" /usr/local/bin/node
    # The tests run awf as an ordinary user from a temporary path, which no profile covers.
    - shell: bash
      run: sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
    - uses: actions/cache@0057852bfaa89a56745cba8c7296529d2fc39830 # v4
      with:
        path: ~/.cache/awf/kernel-*
        key: kernel-${{ hashFiles('guest/kernel.config', 'crates/awf-bundle/src/kernel.rs') }}

# shellcheck shell=bash
# What the other scripts share: the checkout's root, a build cache outside it, and set-up steps.
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
export CARGO_TARGET_DIR=${CARGO_TARGET_DIR:-${XDG_CACHE_HOME:-$HOME/.cache}/awf-build/target}
export PATH=$PATH:${CARGO_HOME:-$HOME/.cargo}/bin

as_root() {
  if [ "$(id -u)" = 0 ]; then "$@"; else sudo "$@"; fi
}

# Installs those of the given Debian packages that are missing.
need_packages() {
  local package missing=() daemon units=()
  for package in "$@"; do
    # Only Debian 12 has this one. Elsewhere the guest kernel is built from its pinned release.
    [ "$package" != linux-source-6.1 ] || grep -qx VERSION_CODENAME=bookworm /etc/os-release || continue
    [ "$(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null)" = installed ] || missing+=("$package")
  done
  [ ${#missing[@]} = 0 ] && return
  # The tests run their own copies. One that is new on this host must not go on listening.
  for daemon in sshd:ssh.socket sshd:ssh.service squid:squid.service nginx:nginx.service; do
    [ -e "/usr/sbin/${daemon%:*}" ] || units+=("$daemon")
  done
  as_root apt-get update -qq >&2
  as_root env DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends "${missing[@]}" >&2
  for daemon in "${units[@]}"; do
    if [ -e "/usr/sbin/${daemon%:*}" ] && [ -d /run/systemd/system ]; then
      as_root systemctl disable --now "${daemon#*:}" >&2
    fi
  done
}

# The same for the packages that files in this directory list.
need_listed() {
  local packages
  mapfile -t packages < <(cd "$root/scripts" && cat "$@")
  need_packages "${packages[@]}"
}

need_rust() {
  command -v cc >/dev/null || need_packages build-essential
  command -v cargo >/dev/null && return
  need_packages ca-certificates curl
  curl --proto '=https' -fsS https://sh.rustup.rs | sh -s -- -y --no-modify-path >&2
}

# Cargo builds as the caller, and only what it runs is root.
run_cargo_targets_as_root() {
  [ "$(id -u)" = 0 ] || export "CARGO_TARGET_$(uname -m | tr '[:lower:]' '[:upper:]')_UNKNOWN_LINUX_GNU_RUNNER=sudo -E"
}

# Writes a .tar.gz whose bytes depend only on its files. Usage: archive OUTPUT TAR-ARGUMENTS...
archive() {
  tar --sort=name --owner=0 --group=0 --numeric-owner --mtime="@${SOURCE_DATE_EPOCH:-1}" -cf - "${@:2}" |
    gzip -9n >"$1"
}

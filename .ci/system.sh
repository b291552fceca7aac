# shellcheck shell=bash
# Functions for the scripts that install things.

# One at a time, since scripts run side by side: sudo may prompt, and `apt-get update` never waits.
as_root() {
  [ "$(id -u)" = 0 ] || set -- sudo "$@"
  flock --close "${BASH_SOURCE[0]}" "$@"
}

# Root is asked for only if a package is missing.
apt_install() {
  local missing=() package
  if ! command -v apt-get >/dev/null; then
    echo "This script needs Debian or Ubuntu. Elsewhere, see docs/install.md." >&2
    exit 1
  fi
  for package in "$@"; do
    [ "$(dpkg-query -Wf '${db:Status-Status}' "$package" 2>/dev/null)" = installed ] || missing+=("$package")
  done
  ((${#missing[@]})) || return 0
  echo "Installing ${missing[*]}"
  as_root apt-get -qq update
  as_root env DEBIAN_FRONTEND=noninteractive apt-get -qq -o DPkg::Lock::Timeout=300 \
    install --no-install-recommends "${missing[@]}" >/dev/null
}

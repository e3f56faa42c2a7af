# shellcheck shell=bash
# Sourced first by every script, from the root of the checkout.

set -euo pipefail
shopt -s inherit_errexit nullglob

say() {
    printf '==> %s\n' "$*" >&2
}

# Each argument after the first is a line of advice.
die() {
    printf 'error: %s\n' "$1" >&2
    shift
    (($# == 0)) || printf '  %s\n' "$@" >&2
    exit 1
}

have() {
    command -v "$1" >/dev/null
}

as_root() {
    if ((EUID == 0)); then
        "$@"
    elif have sudo && { sudo -n true 2>/dev/null || { [[ -t 0 ]] && sudo -v; }; }; then
        sudo "$@"
    else
        die "this step needs root, and sudo cannot be used" "Run this as root, then try again:" " $(printf ' %q' "$@")"
    fi
}

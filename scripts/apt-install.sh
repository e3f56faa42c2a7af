#!/usr/bin/env bash
# Installs Debian packages, as root, without creating, starting or restarting any PostgreSQL cluster.
#
# Left alone, the server's package creates a cluster and starts all that exist. The two files that
# prevent this are in place only while apt runs.

cd "$(dirname "$0")/.." || exit
source scripts/lib/common.sh

readonly POLICY=/usr/sbin/policy-rc.d
readonly SAVED_POLICY=$POLICY.before-pg_ring
readonly NO_CLUSTER=/etc/postgresql-common/createcluster.d/zz-pg_ring.conf
readonly MARK="# Written by pg_ring's set-up, for as long as it runs."

restore() {
    rm -f "$NO_CLUSTER"
    if grep -qsxF "$MARK" "$POLICY"; then rm "$POLICY"; fi
    if [[ -e $SAVED_POLICY || -L $SAVED_POLICY ]]; then mv "$SAVED_POLICY" "$POLICY"; fi
}

((EUID == 0)) || die "$0 must run as root"
umask 022

# An earlier run may have been killed outright.
restore
trap restore EXIT

if [[ -e $POLICY || -L $POLICY ]]; then mv "$POLICY" "$SAVED_POLICY"; fi
printf '%s\n' '#!/bin/sh' "$MARK" 'exit 101' >"$POLICY"
chmod 755 "$POLICY"
mkdir -p "${NO_CLUSTER%/*}"
printf '%s\n' "$MARK" 'create_main_cluster = false' >"$NO_CLUSTER"

# Ubuntu's needrestart would restart a server whose libraries were upgraded.
export DEBIAN_FRONTEND=noninteractive NEEDRESTART_SUSPEND=1
apt-get update -qq || say "Some package lists could not be updated; trying with those at hand"
apt-get install -qq --no-install-recommends --no-upgrade --no-remove -o DPkg::Lock::Timeout=300 "$@" </dev/null

#!/usr/bin/env bash
# Records this version's schema, and a cluster's stored rows, for the tests of every later version.

cd "$(dirname "$0")/.." || exit
source scripts/lib/common.sh
source scripts/lib/extension.sh

version=$(extension_version)
[[ -z $(git tag --list "v$version") ]] ||
    die "version $version is released, so its record must stay as it is" \
        "Raise the version in Cargo.toml and pg_ring.control, and add a script to sql/upgrades/."

mkdir -p sql/released
install_script >"sql/released/pg_ring--$version.sql"
PG_RING_RECORD_RELEASE=1 scripts/test.sh servers --test upgrade recording::
scripts/test.sh servers --test upgrade schema::
say "Commit sql/released and pgrx-tests/tests/upgrade/released, and tag the release as v$version"

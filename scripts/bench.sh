#!/usr/bin/env bash
# Runs the benchmark against a private installation. Arguments go to it: try --help.

cd "$(dirname "$0")/.." || exit
source scripts/lib/common.sh
source scripts/lib/setup.sh
source scripts/lib/extension.sh
source scripts/lib/scratch.sh
source scripts/lib/releases.sh

features=()
if have mongod; then
    set_up build mongodb
    features=(--features mongodb)
else
    set_up build
fi
build_extension release
prepare_harness
[[ $(stat -f -c %T "$SCRATCH") != tmpfs ]] ||
    die "$SCRATCH is in memory, where a flush costs nothing" "Set TMPDIR to a folder on a disk."
bench=(cargo run --release -p ring-bench "${features[@]}" -- "$@")
# The benchmark asks for the last release by this status, before it has measured anything.
readonly NEEDS_RELEASE=3
status=0
"${bench[@]}" || status=$?
((status == NEEDS_RELEASE)) || exit "$status"
stage_earlier_release release earlier
PG_RING_RELEASED_PROGRAMS=$SCRATCH/installations/earlier.bin "${bench[@]}"

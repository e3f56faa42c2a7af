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
if [[ $* =~ --systems[=\ ][a-z,]*released ]]; then
    stage_earlier_release release earlier
    export PG_RING_RELEASED_PROGRAMS=$SCRATCH/installations/earlier.bin
fi
cargo run --release -p ring-bench "${features[@]}" -- "$@"

#!/usr/bin/env bash
# Runs the tests against a private installation. Arguments go to `cargo test`.

cd "$(dirname "$0")/.." || exit
source scripts/lib/common.sh
source scripts/lib/setup.sh
source scripts/lib/extension.sh
source scripts/lib/python.sh
source scripts/lib/scratch.sh

set_up build test
need_python_packages examples/python/requirements.txt
build_extension dev
prepare_harness
PG_RING_LIBFAKETIME=$(libfaketime_path)
export PG_RING_LIBFAKETIME PG_RING_PYTHON=$PYTHON

# The root crate links only inside a server, and has no tests of its own.
packages=(--workspace --exclude pg_ring)
[[ ! " $*" =~ \ (-p|--package) ]] || packages=()
cargo test "${packages[@]}" "$@"

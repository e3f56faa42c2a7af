#!/usr/bin/env bash
# Runs the benchmark against a private installation. Arguments go to it: try --help.

cd "$(dirname "$0")/.." || exit
source scripts/lib/common.sh
source scripts/lib/setup.sh
source scripts/lib/extension.sh
source scripts/lib/scratch.sh

set_up build
build_extension release
prepare_harness
cargo run --release -p ring-bench -- "$@"

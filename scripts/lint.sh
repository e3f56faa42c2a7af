#!/usr/bin/env bash
# Checks formatting, and lints the Rust and the shell.

cd "$(dirname "$0")/.." || exit
source scripts/lib/common.sh
source scripts/lib/setup.sh
source scripts/lib/extension.sh

set_up build lint
cargo fmt --all --check
shellcheck --external-sources .ci/run scripts/*.sh scripts/lib/*.sh

# The extension goes apart from the rest, whose dependencies' features would make pgrx build a second time.
cargo_extension clippy --all-targets -- -D warnings
cargo clippy --workspace --exclude pg_ring --all-targets -- -D warnings

#!/usr/bin/env bash
# Checks formatting and the order of the layers, and lints the Rust, the shell and the Python.

cd "$(dirname "$0")/.." || exit
source scripts/lib/common.sh
source scripts/lib/setup.sh
source scripts/lib/extension.sh
source scripts/lib/python.sh

set_up build lint
cargo fmt --all --check
cargo run --quiet -p ring-layers -- core/src src
shellcheck --external-sources .ci/run scripts/pg_ring_* scripts/*.sh scripts/lib/*.sh

need_python_packages examples/python/requirements.txt scripts/lint-requirements.txt
"$PYTHON" -m ruff format --no-cache --check examples/python
"$PYTHON" -m ruff check --no-cache examples/python
"$PYTHON" -m mypy --strict --cache-dir "$VENV/mypy-cache" examples/python

# The extension goes apart from the rest, whose dependencies' features would make pgrx build a second time.
cargo_extension clippy --all-targets --features testing -- -D warnings
# Again as users build it, since no test in CI runs that build.
cargo_extension clippy -- -D warnings
cargo clippy --workspace --exclude pg_ring --all-targets --all-features -- -D warnings

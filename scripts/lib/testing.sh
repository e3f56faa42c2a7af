# shellcheck shell=bash
# Runs the suites, with cargo-nextest. Needs set_up to have run.

source scripts/lib/extension.sh
source scripts/lib/python.sh
source scripts/lib/scratch.sh

# test_core [NEXTEST_ARGUMENT...]
test_core() {
    cargo nextest run -p ring-core --cargo-profile simulator "$@"
}

# Stages the PostgreSQL of PG_CONFIG with the library of build_extension, for as long as this shell runs.
prepare_servers() {
    need_python_packages examples/python/requirements.txt
    export PG_RING_PYTHON=$PYTHON
    # Each test copies thousands of small files, which costs least in memory.
    if [[ -z ${TMPDIR:-} ]] && has_room_in_memory; then
        export TMPDIR=/dev/shm
    fi
    prepare_harness
}

has_room_in_memory() {
    local -r NEEDED_GB=8
    [[ -w /dev/shm && $(findmnt --noheadings --output OPTIONS /dev/shm) != *noexec* ]] &&
        (($(df --block-size=1G --output=avail /dev/shm | tail -n 1) >= NEEDED_GB))
}

# test_on_servers [NEXTEST_ARGUMENT...]
test_on_servers() {
    local skips=()
    if [[ ! -d ${PG_RING_TEST_DATA:-} ]]; then
        say "The tests of public data are skipped, since PG_RING_TEST_DATA names no folder"
        skips=(--skip jsonplaceholder --skip json_test_suite)
        [[ " $* " == *" -- "* ]] || skips=(-- "${skips[@]}")
    fi
    # The root crate links only inside a server, and has no tests of its own.
    local packages=(--workspace --exclude pg_ring --exclude ring-core)
    # With the tests' own dependencies, so that none is built a second time.
    cargo build --quiet "${packages[@]}" --bin ring-example --test data
    cargo nextest run "${packages[@]}" "$@" "${skips[@]}"
}

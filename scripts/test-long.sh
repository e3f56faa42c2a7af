#!/usr/bin/env bash
# What takes too long for every change. Arguments name the stages to run, and the default is all:
#
#   slow        the tests that need Docker, two major versions or minutes of CPU
#   upgrade     a rolling upgrade from a build of the last release
#   packages    each documented way to install
#   16 17 18    clippy, the tests on real servers and the demo, with conda-forge's build of that version
#   assertions  the tests on real servers, with a PostgreSQL that checks its assertions
#   old-minor   the tests of rechecked rows on PostgreSQL 15.14, whose executor treats them differently
#   seeds       10,000 seeds of the simulator

cd "$(dirname "$0")/.." || exit
source scripts/lib/common.sh
source scripts/lib/setup.sh
source scripts/lib/assertions.sh
source scripts/lib/image.sh
source scripts/lib/package.sh
source scripts/lib/testing.sh

slow() {
    set_up build test package
    need_docker
    test_core --profile long
    build_extension dev
    prepare_servers
    PG_RING_NEWER_PROGRAMS=$(NEWER_PG_CONFIG=${NEWER_PG_CONFIG:-conda:18} stage_newer_installation)
    prepare_test_image dev
    PG_RING_DEB=$(write_deb "$SCRATCH")
    export PG_RING_NEWER_PROGRAMS PG_RING_DEB PG_RING_BASE_IMAGE=$BASE_IMAGE
    # Those that are left out are the stage upgrade.
    test_on_servers --profile long -E 'not test(/^two_builds::/)'
}

version() {
    export PG_CONFIG=conda:$1
    set_up build test lint
    cargo_extension clippy --all-targets -- -D warnings
    scripts/test.sh servers
    scripts/demo.sh run
    scripts/demo.sh stop
}

# Assertions change no interface that the extension uses, so the ordinary build of it serves.
assertions() {
    set_up build test
    build_extension dev
    PG_CONFIG=$(asserting_postgres "$PG_MAJOR")
    prepare_servers
    test_on_servers
}

old_minor() {
    set_up build test
    ((PG_MAJOR == 15)) || { PG_CONFIG=conda:15 && set_up build test; }
    build_extension dev
    PG_CONFIG=$(conda_postgres 15.14)
    prepare_servers
    test_on_servers --test surface isolation::
}

(($# > 0)) || set -- slow upgrade packages 16 17 18 assertions old-minor seeds
for stage; do
    began=$SECONDS
    (
        case $stage in
        slow | assertions | old-minor) "${stage/-/_}" ;;
        upgrade) scripts/test-upgrade.sh ;;
        packages) scripts/test-packages.sh ;;
        16 | 17 | 18) version "$stage" ;;
        seeds) PG_RING_SIM_SEEDS=10000 scripts/test.sh core --profile seeds ;;
        *) die "there is no stage \"$stage\"" ;;
        esac
    )
    say "The stage $stage passed in $((SECONDS - began)) s"
done

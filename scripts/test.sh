#!/usr/bin/env bash
# The tests that every change must pass.
#
#   test.sh core [ARGUMENT...]      those that need no PostgreSQL
#   test.sh servers [ARGUMENT...]   those on real servers, from a private installation
#
# Arguments go to `cargo nextest run`.

cd "$(dirname "$0")/.." || exit
source scripts/lib/common.sh
source scripts/lib/setup.sh
source scripts/lib/testing.sh

set_up build test
case ${1:-} in
core) NEXTEST_PROFILE=core test_core "${@:2}" ;;
servers)
    build_extension dev
    prepare_servers
    test_on_servers "${@:2}"
    ;;
*) die "usage: $0 core | servers [ARGUMENT...]" ;;
esac

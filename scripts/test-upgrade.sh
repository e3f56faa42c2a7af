#!/usr/bin/env bash
# Builds the last release and this checkout, and upgrades three nodes from one to the other under load.
#
#   --record   also keeps what that release stored and sent, from which `make test` repeats the upgrade
#              with one build

cd "$(dirname "$0")/.." || exit
source scripts/lib/common.sh
source scripts/lib/setup.sh
source scripts/lib/testing.sh
source scripts/lib/releases.sh

case $* in
'') ;;
--record)
    [[ ! -e pgrx-tests/tests/upgrade/released/$EARLIER_VERSION/three_nodes ]] ||
        die "release $EARLIER_VERSION is on record, and its record must stay as it is" \
            "To record a later one, name it in scripts/lib/releases.sh."
    export PG_RING_RECORD_RELEASE=1
    ;;
*) die "usage: $0 [--record]" ;;
esac

set_up build test
build_extension dev
prepare_servers
prepare_earlier_release
test_on_servers --profile long --test upgrade two_builds::

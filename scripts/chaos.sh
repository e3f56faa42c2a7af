#!/usr/bin/env bash
# Runs clients against containers under faults, with a release build, and checks their history.

cd "$(dirname "$0")/.." || exit
source scripts/lib/common.sh
source scripts/lib/setup.sh
source scripts/lib/image.sh
source scripts/lib/testing.sh

export PG_RING_CHAOS_MINUTES=${MINUTES:-10} PG_RING_CHAOS_NODES=${NODES:-5} PG_RING_CHAOS_SEED=${SEED:-$SRANDOM}
[[ $PG_RING_CHAOS_MINUTES$PG_RING_CHAOS_NODES$PG_RING_CHAOS_SEED =~ ^[0-9]+$ ]] ||
    die "MINUTES, NODES and SEED must be whole numbers"

set_up build test
need_docker
build_extension release
prepare_test_image release
prepare_harness
test_on_servers --profile long --test chaos --no-capture the_promises_hold

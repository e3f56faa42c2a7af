#!/usr/bin/env bash
# Builds the release library that install.sh installs.

cd "$(dirname "$0")/.." || exit
source scripts/lib/common.sh
source scripts/lib/setup.sh
source scripts/lib/extension.sh

set_up build
build_extension release
say "Built $LIBRARY"

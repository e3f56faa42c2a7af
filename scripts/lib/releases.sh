# shellcheck shell=bash
# Builds an earlier release from its commit, and stages it. Needs prepare_harness to have run.

# The release that `make test-upgrade` begins with, and that the benchmark compares with.
EARLIER_VERSION=0.1.0
EARLIER_COMMIT=26c47a2

# Prints the folder of that release's source, which is kept between runs.
earlier_source() {
    local source draft
    source=$(realpath -m "${CARGO_TARGET_DIR:-target}/releases/$EARLIER_COMMIT")
    if [[ ! -d $source ]]; then
        git cat-file -e "$EARLIER_COMMIT^{commit}" 2>/dev/null ||
            die "this checkout lacks the commit $EARLIER_COMMIT, which is release $EARLIER_VERSION" \
                "Use a clone with the whole history. git fetch --unshallow completes a shallow one."
        draft=$source.draft
        rm -rf "$draft"
        mkdir -p "$draft"
        git archive "$EARLIER_COMMIT" | tar -x -C "$draft"
        # Both releases build in one target folder, to share their dependencies. That takes equal
        # profiles, and two names for the libraries, or Cargo would mistake one for the other.
        sed -i -e '/^\[profile\./,$d' -e 's/^\[lib\]$/&\nname = "earlier_pg_ring"/' "$draft/Cargo.toml"
        sed -n '/^\[profile\./,$p' Cargo.toml >>"$draft/Cargo.toml"
        mv "$draft" "$source"
    fi
    echo "$source"
}

# stage_earlier_release dev|release NAME...
# Builds that release, and stages an installation of it for each name, with its programs in NAME.bin.
stage_earlier_release() (
    source=$(earlier_source)
    target=${source%/releases/*}
    say "Building pg_ring $EARLIER_VERSION ($1) for PostgreSQL $PG_MAJOR"
    cargo_extension build --locked --profile "$1" --manifest-path "$source/Cargo.toml" --target-dir "$target"
    # The release's own script says which files it installs.
    cd "$source" || exit
    source scripts/lib/extension.sh
    for name in "${@:2}"; do
        LIBRARY=$target/${1/dev/debug}/libearlier_pg_ring.so stage_installation "$SCRATCH/installations/$name"
        ln -s "$name$("$PG_CONFIG" --bindir)" "$SCRATCH/installations/$name.bin"
    done
)

# Stages that release, and an installation for each of the nodes a, b and c, and tells the tests where.
prepare_earlier_release() {
    stage_earlier_release dev earlier a b c
    PG_RING_EARLIER_SOURCE=$(earlier_source)
    export PG_RING_INSTALLATIONS=$SCRATCH/installations
    export PG_RING_EARLIER_VERSION=$EARLIER_VERSION PG_RING_EARLIER_SOURCE
}

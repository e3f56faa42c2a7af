# shellcheck shell=bash
# Builds the extension and lays out its files. Needs set_up to have run.

# cargo_extension SUBCOMMAND [ARGUMENT...]
# Every target goes through here: with one environment and one set of features, they share pgrx's bindings.
cargo_extension() (
    export PGRX_PG_CONFIG_PATH=$PG_CONFIG
    PQ_LIB_DIR=$("$PG_CONFIG" --libdir)
    export PQ_LIB_DIR
    if grep -qE '^#define (HAVE_XLOCALE_H|LOCALE_T_IN_XLOCALE)' "$("$PG_CONFIG" --includedir-server)/pg_config.h"; then
        export CPATH=$PWD/scripts/compat${CPATH:+:$CPATH}
    fi
    cargo "$1" -p pg_ring --no-default-features --features "pg$PG_MAJOR" "${@:2}"
)

# build_extension dev|release
# Sets LIBRARY to the file that was built.
build_extension() {
    say "Building pg_ring ($1) for PostgreSQL $PG_MAJOR"
    # Cargo is asked for the path, since its environment and its configuration can both move it.
    LIBRARY=$(cargo_extension build --profile "$1" --message-format json-render-diagnostics |
        sed -nE 's|.*"([^"]*/libpg_ring\.so)".*|\1|p')
}

# write_extension_files ROOT
# Writes the files at the paths that PostgreSQL expects, under ROOT.
write_extension_files() (
    local extensions version
    extensions=$1$("$PG_CONFIG" --sharedir)/extension
    version=$(sed -nE "s/^default_version = '(.*)'/\1/p" pg_ring.control)

    umask 022
    install -D -m 755 "$LIBRARY" "$1$("$PG_CONFIG" --pkglibdir)/pg_ring.so"
    install -D -m 755 scripts/pg_ring_import "$1$("$PG_CONFIG" --bindir)/pg_ring_import"
    install -D -m 644 pg_ring.control "$extensions/pg_ring.control"
    LC_ALL=C
    cat sql/[0-9]*.sql </dev/null >"$extensions/pg_ring--$version.sql"
)

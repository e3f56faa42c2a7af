# shellcheck shell=bash
# Builds the extension and lays out its files. Needs set_up to have run.

# cargo_extension SUBCOMMAND [ARGUMENT...]
# Every target goes through here: with one environment and one set of features, they share pgrx's bindings.
cargo_extension() (
    export PGRX_PG_CONFIG_PATH=$PG_CONFIG
    PQ_LIB_DIR=$("$PG_CONFIG" --libdir)
    PG_RING_WAY_TO_LIBPQ=$(realpath --relative-to "$("$PG_CONFIG" --pkglibdir)" "$PQ_LIB_DIR")
    export PQ_LIB_DIR PG_RING_WAY_TO_LIBPQ
    # Also for a PostgreSQL that does not need it, since pgrx is built again whenever this changes.
    [[ -e /usr/include/xlocale.h ]] || export CPATH=$PWD/scripts/compat${CPATH:+:$CPATH}
    cargo "$1" -p pg_ring --no-default-features --features "pg$PG_MAJOR" "${@:2}"
)

# build_extension dev|release
# Sets LIBRARY to the file that was built. Only dev has failpoints and timers that tests can scale.
build_extension() {
    local built package options=()
    # Tests spend half of their time in these, unless they are optimized. Only this build pays for that.
    for package in pg_ring ring-core; do
        options+=(--config "profile.dev.package.$package.opt-level=2" --config "profile.dev.package.$package.debug=false"
            --config "profile.dev.package.$package.debug-assertions=false")
    done
    [[ $1 != dev ]] || options+=(--features testing)
    say "Building pg_ring ($1) for PostgreSQL $PG_MAJOR"
    # Cargo is asked for the path, since its environment and its configuration can both move it.
    built=$(cargo_extension build --profile "$1" "${options[@]}" --message-format json-render-diagnostics |
        sed -nE 's|.*"([^"]*/libpg_ring\.so)".*|\1|p')
    # Cargo writes every major version's library to that one path.
    LIBRARY=${built%.so}-pg$PG_MAJOR.so
    cp --remove-destination "$built" "$LIBRARY"
}

extension_version() {
    sed -nE "s/^default_version = '(.*)'/\1/p" pg_ring.control
}

install_script() (
    LC_ALL=C
    cat sql/[0-9]*.sql </dev/null
)

# lay_out LIBRARIES SHARED PROGRAMS
# Writes all that is installed into these three directories.
lay_out() (
    umask 022
    install -D -m 644 "$LIBRARY" "$1/pg_ring.so"
    install -D -m 644 -t "$2/extension" pg_ring.control sql/upgrades/*.sql
    install_script >"$2/extension/pg_ring--$(extension_version).sql"
    install -D -m 644 -t "$2/pg_ring/examples" examples/{tour,check,prepare-node}.sql examples/alerts.yml
    install -D -m 644 -t "$2/pg_ring/scripts/lib" scripts/lib/{common,servers,tour}.sh
    install -D -m 755 -t "$3" scripts/pg_ring_import scripts/pg_ring_tour
)

# write_extension_files ROOT
# Writes them at the paths that PostgreSQL expects, under ROOT.
write_extension_files() {
    lay_out "$1$("$PG_CONFIG" --pkglibdir)" "$1$("$PG_CONFIG" --sharedir)" "$1$("$PG_CONFIG" --bindir)"
}

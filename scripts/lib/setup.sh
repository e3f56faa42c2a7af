# shellcheck shell=bash
# Chooses a PostgreSQL, and installs whatever the build lacks.

source scripts/lib/conda.sh

readonly SUPPORTED_MAJORS=(18 17 16 15)
readonly DEBIAN_PREFIX=/usr/lib/postgresql

# set_up build|package|test|lint|mongodb...
# Sets PG_CONFIG and PG_MAJOR. Asks for root only if something is missing.
set_up() {
    have cargo || die "cargo is not on the PATH" "Install Rust: https://rustup.rs"
    choose_postgres

    local packages purpose
    mapfile -t packages < <(for purpose; do "missing_for_$purpose"; done | sort -u)
    ((${#packages[@]} == 0)) || install_packages "${packages[@]}"
    check_postgres

    # pgrx formats the bindings that it generates.
    need_rust_component rustfmt fmt
    [[ " $* " != *" lint "* ]] || need_rust_component clippy clippy
    [[ " $* " != *" test "* ]] || cargo nextest --version &>/dev/null || cargo install --locked cargo-nextest
}

choose_postgres() {
    [[ -n ${PG_CONFIG:-} ]] || PG_CONFIG=$(installed_postgres)
    [[ -n $PG_CONFIG ]] || PG_CONFIG=$(packaged_postgres)

    if [[ $PG_CONFIG =~ ^conda:([0-9]+)$ ]]; then
        PG_MAJOR=${BASH_REMATCH[1]}
        ! is_supported "$PG_MAJOR" || PG_CONFIG=$(conda_postgres "$PG_MAJOR")
    elif have "$PG_CONFIG"; then
        PG_MAJOR=$(major_of "$PG_CONFIG")
        # One spelling for each installation, because pgrx regenerates its bindings when it changes.
        PG_CONFIG=$("$PG_CONFIG" --bindir)/pg_config
    elif [[ $PG_CONFIG =~ ^$DEBIAN_PREFIX/([0-9]+)/bin/pg_config$ ]]; then
        PG_MAJOR=${BASH_REMATCH[1]}
    else
        die "PG_CONFIG is $PG_CONFIG, which is not a program"
    fi
    is_supported "$PG_MAJOR" ||
        die "pg_ring needs PostgreSQL 15 to 18, but $PG_CONFIG is version ${PG_MAJOR:-unknown}" \
            "Choose another with PG_CONFIG=/path/to/pg_config."
}

# As set_up, for NEWER_PG_CONFIG in place of the one that was chosen. Call it in a subshell.
set_up_newer() {
    local older=$PG_MAJOR
    PG_CONFIG=$NEWER_PG_CONFIG
    set_up build
    ((PG_MAJOR > older)) || die "NEWER_PG_CONFIG is PostgreSQL $PG_MAJOR, which is not later than $older"
}

installed_postgres() {
    if have pg_config && is_supported "$(major_of pg_config)" && [[ -x $(pg_config --bindir)/postgres ]]; then
        echo pg_config
        return
    fi
    local major
    for major in "${SUPPORTED_MAJORS[@]}"; do
        if [[ -x $DEBIAN_PREFIX/$major/bin/postgres ]]; then
            echo "$DEBIAN_PREFIX/$major/bin/pg_config"
            return
        fi
    done
}

packaged_postgres() {
    have apt-get || die "found no PostgreSQL 15 to 18" "Install one, and pass PG_CONFIG=/path/to/pg_config."
    newest_in_apt && return
    as_root apt-get update -qq >&2
    newest_in_apt ||
        die "this distribution does not package PostgreSQL 15 to 18" \
            "Add PostgreSQL's own repository (https://wiki.postgresql.org/wiki/Apt)," \
            "or pass PG_CONFIG=/path/to/pg_config."
}

newest_in_apt() {
    local major
    for major in "${SUPPORTED_MAJORS[@]}"; do
        if [[ $(LC_ALL=C apt-cache policy "^postgresql-$major\$") =~ Candidate:\ [0-9] ]]; then
            echo "$DEBIAN_PREFIX/$major/bin/pg_config"
            return
        fi
    done
    return 1
}

major_of() {
    "$1" --version | sed -nE 's/^PostgreSQL ([0-9]+).*/\1/p'
}

is_supported() {
    [[ " ${SUPPORTED_MAJORS[*]} " == *" $1 "* ]]
}

is_debian_postgres() {
    [[ $PG_CONFIG == "$DEBIAN_PREFIX"/* ]]
}

missing_for_build() {
    have cc || echo gcc
    have make || echo make
    [[ -e /usr/include/stdio.h ]] || echo libc6-dev
    [[ -n ${LIBCLANG_PATH:-} ]] || any_exists /usr/lib{,64,/llvm-*/lib}/libclang.so || echo libclang-dev

    is_debian_postgres || return 0
    [[ -x $DEBIAN_PREFIX/$PG_MAJOR/bin/postgres ]] || echo "postgresql-$PG_MAJOR"
    [[ -e /usr/include/postgresql/$PG_MAJOR/server/postgres.h ]] || echo "postgresql-server-dev-$PG_MAJOR"
    [[ -e /usr/include/postgresql/libpq-fe.h ]] || echo libpq-dev
}

missing_for_package() {
    have strip || echo binutils
    ! is_debian_postgres || have dpkg-shlibdeps || echo dpkg-dev
}

missing_for_test() {
    have openssl || echo openssl
    missing_for_python
}

missing_for_lint() {
    have shellcheck || echo shellcheck
    missing_for_mongodb
    missing_for_python
}

# What its driver is built with.
missing_for_mongodb() {
    have pkg-config || echo pkg-config
    [[ -e /usr/include/openssl/ssl.h ]] || echo libssl-dev
}

missing_for_python() {
    python3 -c 'import ensurepip' 2>/dev/null || echo python3-venv
}

any_exists() {
    local path
    for path; do
        [[ ! -e $path ]] || return 0
    done
    return 1
}

install_packages() {
    have apt-get || die "some packages are missing" "Install this system's equivalents of Debian's: $*"
    say "Installing $*"
    as_root "$PWD/scripts/apt-install.sh" "$@"
}

check_postgres() {
    local file
    for file in "$("$PG_CONFIG" --bindir)/postgres" \
        "$("$PG_CONFIG" --includedir-server)/postgres.h" \
        "$("$PG_CONFIG" --libdir)/libpq.so"; do
        [[ -e $file ]] || die "$file is missing" "$PG_CONFIG must come with a server, its headers and libpq."
    done
}

# need_rust_component COMPONENT CARGO_SUBCOMMAND
need_rust_component() {
    ! cargo "$2" --version &>/dev/null || return 0
    have rustup || die "$1 is missing" "Install it from where your Rust came from."
    rustup component add "$1"
}

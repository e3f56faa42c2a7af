# shellcheck shell=bash
# The distribution's PostgreSQL, built from its source package with assertions, which catch misuse of
# the server's internals that an ordinary build lets pass.

# asserting_postgres MAJOR
# Prints the path of its pg_config, and builds it the first time.
asserting_postgres() (
    prefix=$(conda_folder)/postgresql-$1-assertions
    if [[ ! -e $prefix/is-complete ]]; then
        { have bison && have flex && [[ -e /usr/include/unicode/ucol.h && -e /usr/include/zlib.h ]]; } ||
            install_packages bison flex libicu-dev zlib1g-dev libssl-dev pkg-config >&2
        work=$(mktemp -d)
        trap 'rm -rf "$work"' EXIT
        say "Building PostgreSQL $1 with assertions in $prefix"
        umask 022
        cd "$work" || exit
        download_source "postgresql-$1" >&2
        tar --extract --strip-components=1 --file postgresql-*.orig.tar.*
        {
            ./configure --prefix="$prefix" --enable-cassert --with-icu --with-openssl --without-readline CFLAGS=-O1 &&
                make --jobs "$(nproc)" world-bin && make install-world-bin
        } &>log || die "it could not be built" "$(tail -n 20 log)"
        touch "$prefix/is-complete"
    fi
    echo "$prefix/bin/pg_config"
)

# download_source PACKAGE
# Into the current folder, which also gets the lists, so that the machine's own sources stay as they are.
download_source() {
    local options=(-qq -o "Dir::Etc::SourceList=$PWD/sources.list" -o Dir::Etc::SourceParts=-
        -o "Dir::State::Lists=$PWD/lists" -o "Dir::Cache=$PWD" -o "APT::Sandbox::User=$(id -un)")
    mkdir lists
    # shellcheck disable=SC2016 # apt fills these in.
    apt-get indextargets --format 'deb-src $(REPO_URI) $(RELEASE) $(COMPONENT)' \
        'Identifier: Packages' "Origin: $(os_release NAME | cut -d ' ' -f 1)" | sort -u >sources.list
    apt-get "${options[@]}" update
    apt-get "${options[@]}" source --download-only "$1"
}

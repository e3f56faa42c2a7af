#!/usr/bin/env bash
# Installs a release build into the PostgreSQL of PG_CONFIG, under DESTDIR if that is set.

cd "$(dirname "$0")/.." || exit
source scripts/lib/common.sh
source scripts/lib/setup.sh
source scripts/lib/extension.sh

# Whether this user may create files in a directory, which need not exist yet.
can_write_in() {
    local directory=$1
    until [[ -e $directory ]]; do directory=$(dirname "$directory"); done
    [[ -w $directory ]]
}

set_up build
build_extension release

files=$(mktemp -d)
trap 'rm -rf "$files"' EXIT
write_extension_files "$files"

# install_directory DIRECTORY MODE
install_directory() {
    local destination=${DESTDIR:-}$1 copy
    # `install` replaces a file instead of overwriting it, which a running server survives.
    copy=(install -v -D -m "$2" -t "$destination" "$files$1"/pg_ring*)
    if can_write_in "$destination"; then
        "${copy[@]}"
    else
        # If sudo cannot be used, the command that is printed needs these files.
        trap - EXIT
        as_root "${copy[@]}"
        trap 'rm -rf "$files"' EXIT
    fi
}

install_directory "$("$PG_CONFIG" --pkglibdir)" 644
install_directory "$("$PG_CONFIG" --sharedir)/extension" 644
install_directory "$("$PG_CONFIG" --bindir)" 755

say "Installed. Add pg_ring to shared_preload_libraries, restart the server, and run CREATE EXTENSION pg_ring."

# shellcheck shell=bash
# A private installation in the scratch folder's root/, so that servers can run with pg_ring and leave
# the system's PostgreSQL alone.

source scripts/lib/servers.sh

fill_scratch() {
    stage_installation "$SCRATCH/root"
    use_programs "root$("$PG_CONFIG" --bindir)"
}

# Builds for NEWER_PG_CONFIG, stages that too, and prints the folder of its programs.
stage_newer_installation() (
    set_up_newer >&2
    build_extension dev
    stage_installation "$SCRATCH/newer"
    echo "$SCRATCH/newer$("$PG_CONFIG" --bindir)"
)

# PostgreSQL finds its files relative to its program's real path. So programs are copied, and the rest is linked.
stage_installation() (
    local root=$1 bindir sharedir directory directories
    bindir=$("$PG_CONFIG" --bindir)
    sharedir=$("$PG_CONFIG" --sharedir)
    directories=("$("$PG_CONFIG" --libdir)" "$("$PG_CONFIG" --pkglibdir)" "$sharedir" "$sharedir/extension")

    # Links come last, so that nothing can be written through one into the real installation.
    umask 022
    mkdir -p "$root$bindir" "${directories[@]/#/$root}"
    install -t "$root$bindir" "$bindir"/{postgres,initdb,psql,pgbench,vacuumdb,pg_*}
    write_extension_files "$root"
    for directory in "${directories[@]}"; do
        link_entries "$directory" "$root$directory"
    done

    is_relocated "$root" || rewrite_built_in_paths "$root"
    is_relocated "$root" || die "the PostgreSQL of $PG_CONFIG cannot run from another folder"
)

is_relocated() {
    [[ $("$1$("$PG_CONFIG" --bindir)/pg_config" --sharedir) == "$1"/* ]]
}

# Conda writes the installation's paths into its programs, over longer placeholders, and that defeats
# relocation. It also leaves room after each path, so our copies can be given other paths the same way.
rewrite_built_in_paths() {
    local option
    for option in --sharedir --pkglibdir; do
        ROOT=$1 DIRECTORY=$("$PG_CONFIG" "$option") perl -0777 -pi -e '
            my $room = length $ENV{ROOT};
            s/\Q$ENV{DIRECTORY}\E\0{$room}(?=\0)/$ENV{ROOT}$ENV{DIRECTORY}/g
        ' "$1$("$PG_CONFIG" --bindir)"/{postgres,pg_config}
    done
}

# link_entries FROM TO
link_entries() {
    local entry entries=()
    for entry in "$1"/*; do
        [[ ${entry##*/} == pg_ring* || -e $2/${entry##*/} || -L $2/${entry##*/} ]] || entries+=("$entry")
    done
    ((${#entries[@]} == 0)) || ln -s -t "$2" "${entries[@]}"
}

# Makes a scratch folder that lasts as long as this script, and tells the harness in pgrx-tests/ about it.
prepare_harness() {
    create_scratch
    trap remove_scratch EXIT
    fill_scratch
    init_data_directory "$SCRATCH/servers/template"
    export PG_RING_SCRATCH=$SCRATCH
}

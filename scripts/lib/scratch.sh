# shellcheck shell=bash
# A scratch folder, so that servers can run with pg_ring and leave the system's PostgreSQL alone:
#
#   root/     a private installation, with pg_ring in it
#   bin       a link to its programs
#   servers/  data directories and secrets, open to the servers' user only

# PostgreSQL refuses to run as root.
server_user() {
    if ((EUID != 0)); then
        id -un
    elif id postgres &>/dev/null; then
        echo postgres
    else
        echo nobody
    fi
}

# Runs a command away from the checkout, which that user may not be able to read, and without the
# caller's PG* variables, which would redirect the server or its connections to peers.
as_server_user() {
    local user switch=()
    user=$(server_user)
    ((EUID != 0)) || switch=(setpriv --reuid "$user" --regid "$(id -g "$user")" --clear-groups)
    "${switch[@]}" env -i -C / PATH="$PATH" ${LD_LIBRARY_PATH:+"LD_LIBRARY_PATH=$LD_LIBRARY_PATH"} "$@"
}

# Sets SCRATCH. The caller arranges for remove_scratch before it calls fill_scratch.
create_scratch() {
    SCRATCH=$(realpath "$(mktemp -d -t pg_ring.XXXXXXXXXX)")
    chmod 755 "$SCRATCH"
}

fill_scratch() {
    stage_installation "$SCRATCH/root"
    ln -s "root$("$PG_CONFIG" --bindir)" "$SCRATCH/bin"
    install -d -m 700 -o "$(server_user)" -g "$(id -g "$(server_user)")" "$SCRATCH/servers"
    as_server_user test -x "$SCRATCH/bin/postgres" -a -r "$("$PG_CONFIG" --sharedir)/postgres.bki" ||
        die "the user $(server_user) cannot run PostgreSQL from $SCRATCH" \
            "TMPDIR must allow programs, and both it and PostgreSQL's own files must be open to that user."
    new_password | write_private "$SCRATCH/servers/password"
}

# PostgreSQL finds its files relative to its program's real path. So programs are copied, and the rest is linked.
stage_installation() (
    local root=$1 bindir sharedir directory directories
    bindir=$("$PG_CONFIG" --bindir)
    sharedir=$("$PG_CONFIG" --sharedir)
    directories=("$("$PG_CONFIG" --libdir)" "$("$PG_CONFIG" --pkglibdir)" "$sharedir" "$sharedir/extension")

    # Links come last, so that nothing can be written through one into the real installation.
    umask 022
    mkdir -p "$root$bindir" "${directories[@]/#/$root}"
    install -t "$root$bindir" "$bindir"/{postgres,initdb,psql,pg_*}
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

new_password() {
    od -An -N16 -tx1 /dev/urandom | tr -d ' '
}

# Copies standard input to a file that only the servers' user can read.
write_private() {
    as_server_user tee "$1" >/dev/null
    as_server_user chmod 600 "$1"
}

# Every login needs a password, since any local user can reach a loopback port.
init_data_directory() {
    as_server_user "$SCRATCH/bin/initdb" --pgdata "$1" --username postgres --encoding UTF8 --locale C \
        --auth scram-sha-256 --pwfile "$SCRATCH/servers/password" --no-sync >/dev/null
}

# Prints the ids of the server that runs in a data directory, if one does, the postmaster's first.
server_processes() {
    local postmaster
    postmaster=$(head -n 1 "$1/postmaster.pid" 2>/dev/null) || return 0
    # After a crash the file remains, and its id may have gone to another program.
    as_server_user test "/proc/$postmaster/cwd" -ef "$1" || return 0
    echo "$postmaster"
    grep -lsx "PPid:[[:space:]]*$postmaster" /proc/[0-9]*/status | cut -d / -f 3 || true
}

# await_exit PROCESS...
await_exit() {
    local process deadline=$((SECONDS + 30))
    for process; do
        # In a container there may be nothing that reaps zombies.
        while grep -qsE '^State:\s+[^Z[:space:]]' "/proc/$process/status"; do
            ((SECONDS < deadline)) || die "process $process does not exit"
            sleep 0.05
        done
    done
}

# Stops the servers that still run there, frozen ones too.
remove_scratch() {
    local pid_file processes
    for pid_file in "$SCRATCH"/servers/*{,/data}/postmaster.pid; do
        mapfile -t processes < <(server_processes "${pid_file%/*}")
        ((${#processes[@]} > 0)) || continue
        kill -QUIT "${processes[0]}" 2>/dev/null || true
        kill -CONT "${processes[@]}" 2>/dev/null || true
        await_exit "${processes[@]}"
    done
    rm -rf "$SCRATCH"
}

# Makes a scratch folder that lasts as long as this script, and tells the harness in pgrx-tests/ about it.
prepare_harness() {
    create_scratch
    trap remove_scratch EXIT
    fill_scratch
    init_data_directory "$SCRATCH/servers/template"
    export PG_RING_SCRATCH=$SCRATCH
}

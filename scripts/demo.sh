#!/usr/bin/env bash
# Three servers on loopback, and a tour of them.
#
#   demo.sh run           replace any earlier demo, and give the tour
#   demo.sh psql NODE     open a prompt
#   demo.sh kill NODE     kill -9 all its processes
#   demo.sh start NODE    start it again
#   demo.sh stop          stop all three, and remove their files

cd "$(dirname "$0")/.." || exit
source scripts/lib/common.sh
source scripts/lib/setup.sh
source scripts/lib/extension.sh
source scripts/lib/scratch.sh

readonly NODES=(a b c)
# The scratch folder's name is random, so later commands find it through this link.
readonly LINK=target/demo

run() {
    set_up build
    build_extension dev
    stop

    create_scratch
    trap abandon EXIT
    mkdir -p "${LINK%/*}"
    ln -s "$SCRATCH" "$LINK"
    fill_scratch

    say "Starting three servers in $SCRATCH"
    local node peer_password
    peer_password=$(new_password)
    write_private "$SCRATCH/servers/passfile" <<<"127.0.0.1:*:*:ring_peer:$peer_password"
    for node in "${NODES[@]}"; do
        create_node "$node"
    done

    PEER_PASSWORD=$peer_password psql_on a --no-psqlrc --file examples/tour.sql
    trap - EXIT
    cat <<END

The three nodes are still running.

  make demo-psql NODE=a       a psql prompt on a (or b, or c)
  scripts/demo.sh kill b      kill -9 a node
  scripts/demo.sh start b     start it again
  make demo-stop              stop them all, and remove their files
END
}

abandon() {
    tail -v -n 20 "$SCRATCH"/servers/*.log </dev/null >&2
    say "The demo failed"
    stop
}

create_node() {
    local node=$1 data=$SCRATCH/servers/$1 port
    init_data_directory "$data"
    port=$(free_port)
    as_server_user tee -a "$data/postgresql.conf" >/dev/null <<END
listen_addresses = '127.0.0.1'
port = $port
unix_socket_directories = ''
cluster_name = '$node'
shared_preload_libraries = 'pg_ring'
ring.peer_conninfo = 'passfile=''$SCRATCH/servers/passfile'''
END
    # A libpq service for each node lets the tour say `\connect service=b`.
    (umask 077 && cat >>"$SCRATCH/services") <<END
[$node]
host=127.0.0.1
port=$port
dbname=postgres
user=postgres
password=$(<"$SCRATCH/servers/password")
END
    start_node "$node"
}

# Below the range of outgoing connections, one of which could take the port while its node is down.
free_port() {
    local port
    while true; do
        port=$((20000 + RANDOM % 10000))
        grep -qs "$(printf ':%04X ' "$port")" /proc/net/tcp /proc/net/tcp6 || break
    done
    echo "$port"
}

start_node() {
    as_server_user "$SCRATCH/bin/pg_ctl" start --silent --pgdata "$SCRATCH/servers/$1" --log "$SCRATCH/servers/$1.log"
}

kill_node() {
    local data=$SCRATCH/servers/$1 processes
    mapfile -t processes < <(server_processes "$data")
    ((${#processes[@]} > 0)) || die "node $1 is not running"
    # A child may have exited since it was listed.
    kill -KILL "${processes[@]}" 2>/dev/null || true
    await_exit "${processes[@]}"
    # PostgreSQL would take an unreaped postmaster for a live one.
    rm "$data/postmaster.pid"
}

psql_on() (
    # The caller's libpq settings are meant for other servers.
    unset "${!PG@}"
    PGSERVICEFILE=$SCRATCH/services "$SCRATCH/bin/psql" --set "PROMPT1=$1%R%x%# " "${@:2}" "service=$1"
)

# Sets SCRATCH. Once the folder has been cleared away, anybody may have taken its name.
find_demo() {
    SCRATCH=$(readlink "$LINK") && [[ -d $SCRATCH && ! -L $SCRATCH && -O $SCRATCH ]]
}

need_node() {
    find_demo || die "the demo is not running" "Start it with: make demo"
    [[ " ${NODES[*]} " == *" $1 "* ]] || die "there is no node \"$1\"" "The nodes are: ${NODES[*]}"
}

stop() {
    if find_demo; then
        remove_scratch
        say "Stopped the demo's servers, and removed $SCRATCH"
    fi
    rm -f "$LINK"
}

case ${1:-} in
run) run ;;
stop) stop ;;
psql)
    need_node "${2:-}"
    psql_on "${@:2}"
    ;;
kill | start)
    need_node "${2:-}"
    "$1_node" "$2"
    ;;
*) die "usage: $0 run | stop | psql NODE | kill NODE | start NODE" ;;
esac

#!/bin/sh
# Two containers that share a daemon. They need its user, its runtime folder and one network, and nothing else.
# These are made with unshare; compose.yaml has the same for a container engine.
set -eu
# shellcheck disable=SC2016 # The inner shell expands them.
exec unshare --map-root-user --net --pid --fork --mount-proc sh -ec '
    PATH=$PATH:/usr/sbin
    ip link set lo up
    export PVROCE_RUNTIME_DIR=$(mktemp -d)
    container() { unshare --pid --ipc --uts --fork --mount-proc "$@"; }

    container pvroced &
    until pvroce stat >/dev/null 2>&1; do sleep 0.1; done
    container pvroce run -- ibv_rc_pingpong -g 0 &
    until ss -Hltn | grep -q .; do sleep 0.1; done
    container pvroce run -- ibv_rc_pingpong -g 0 127.0.0.1
    wait $!
    rm -r "$PVROCE_RUNTIME_DIR"
'

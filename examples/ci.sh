#!/bin/sh
# A project's RDMA tests in CI, with no root, module or card. Put your own test command in place of ./rdma-test.
set -eu
folder=$(mktemp -d)
trap 'rm -rf "$folder"' EXIT
cd "$folder"
cat >rdma-test <<'END'
#!/bin/sh -e
timeout 60 ibv_rc_pingpong -g 0 -n 200 &
until ss -Hltn 'sport = 18515' | grep -q .; do sleep 0.1; done
timeout 60 ibv_rc_pingpong -g 0 -n 200 127.0.0.1
wait $!
END
chmod +x rdma-test

pvroce run -- ./rdma-test
# Again on a bad network, which the seed makes the same each time.
pvroce run --fault drop=2%,reorder=1%,seed=7 -- ./rdma-test

# NOT RUN: the tests have no container engine. containers.sh does the same with unshare, and is run.
# The image is Debian with the packages pvroce and perftest.
x-shared: &shared
  image: pvroce
  environment: {PVROCE_RUNTIME_DIR: /sockets/run}
  volumes: ["sockets:/sockets"]

services:
  daemon:
    <<: *shared
    command: pvroced
    healthcheck: {test: pvroce stat --json, interval: 1s}
  server:
    <<: *shared
    network_mode: service:daemon
    depends_on: {daemon: {condition: service_healthy}}
    command: pvroce run -- ib_write_bw
  client:
    <<: *shared
    network_mode: service:daemon
    depends_on: [server]
    command: sh -c "sleep 1; pvroce run -- ib_write_bw 127.0.0.1"

volumes:
  sockets:

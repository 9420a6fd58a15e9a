# An image with pvroce and perftest. It needs no privileges, devices or host network:
#     docker build -t pvroce . && docker run --rm pvroce pvroce run -- ibv_devinfo
# To add pvroce to an image of your own, copy the two lines that end this file, with `--from=pvroce /opt/pvroce`.
#
# This has not been run with a container engine. The tests run scripts/tarball, and use its result in a bare tree.
FROM debian:12 AS build
WORKDIR /source
COPY scripts/deps scripts/
RUN scripts/deps package
COPY . .
RUN meson setup /build --prefix /pvroce --libdir lib && meson install -C /build && \
    scripts/tarball /pvroce /pvroce.tar.gz && tar -xf /pvroce.tar.gz -C /opt

# `docker build --target tarball --output FOLDER .` gives only the tarball.
FROM scratch AS tarball
COPY --from=build /pvroce.tar.gz /

FROM ubuntu:22.04
RUN apt-get update && apt-get install -y --no-install-recommends perftest ibverbs-utils && rm -rf /var/lib/apt/lists/*
COPY --from=build /opt/pvroce /opt/pvroce
ENV PATH=/opt/pvroce/bin:$PATH

# The builder needs Rust, a C compiler and apt. The base needs only glibc and libgcc, no older than
# the builder's.
ARG BUILDER_IMAGE=docker.io/library/rust:1.95-slim-bookworm
ARG BASE_IMAGE=gcr.io/distroless/cc-debian12:nonroot

FROM ${BUILDER_IMAGE} AS build
WORKDIR /src
COPY scripts/install.sh scripts/
RUN scripts/install.sh cc protoc
COPY . .
ARG PROFILE=release
RUN cargo install --locked --path . --profile "${PROFILE}" --config benches/tuned.toml --root /out \
    --config "target.'cfg(all())'.rustflags=['-Cprofile-use=/src/benches/reach.profdata']" \
    && strip /out/bin/reach

FROM ${BASE_IMAGE}
LABEL org.opencontainers.image.title="Agent-Reach" org.opencontainers.image.licenses="Apache-2.0"
COPY --from=build /out/bin/reach /usr/local/bin/reach
# Hooks and `kubectl exec` look the program up by name.
ENV PATH=/usr/local/bin:/usr/bin:/bin
# A number, so that the kubelet can see that it is not root.
USER 65532:65532
EXPOSE 8912 8913
ENTRYPOINT ["reach"]
CMD ["sidecar"]

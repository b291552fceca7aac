# The image of the gateway and the sidecar, and the base of an agent's own.
#   docker build -f Containerfile -t sandbox-gateway .
FROM debian:bookworm-slim AS build
RUN apt-get update && apt-get install -y --no-install-recommends \
    ca-certificates gcc libc6-dev libcap-dev python3-dev python3-venv
COPY hatch_build.py pyproject.toml README.md /src/
COPY certs /src/certs
COPY config /src/config
COPY gateway /src/gateway
COPY runner /src/runner
COPY tools /src/tools
RUN python3 -m venv /opt/sandbox-gateway \
    && HATCH_BUILD_HOOK_ENABLE_CUSTOM=true /opt/sandbox-gateway/bin/pip install "/src[leaks,valkey]"

FROM debian:bookworm-slim
RUN apt-get update && apt-get install -y --no-install-recommends \
    ca-certificates curl libcap2 libseccomp2 python3 \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --create-home agent \
    && install -d -o agent /workspace
COPY --from=build /opt/sandbox-gateway /opt/sandbox-gateway
USER 10001
WORKDIR /workspace
ENTRYPOINT ["/opt/sandbox-gateway/bin/sandbox-gateway"]

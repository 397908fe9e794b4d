# kv-coordinator and kv-conductor, for x86-64 and aarch64. From the root of the checkout:
#   docker buildx build --platform linux/amd64,linux/arm64 --file deploy/Dockerfile --tag NAME .
ARG BASE=python:3.11-slim-bookworm

FROM ${BASE} AS build
ARG EXTRAS=kubernetes,picker,otel,harmony
ARG PIP_INDEX_URL
WORKDIR /src
COPY pyproject.toml constraints.txt README.md LICENSE ./
COPY coordinator coordinator
COPY engine_adapters engine_adapters
RUN python -m venv /opt/kv-coordinator \
    && /opt/kv-coordinator/bin/pip install --no-cache-dir --only-binary=:all: --constraint constraints.txt ".[${EXTRAS}]"

FROM ${BASE}
COPY --from=build /opt/kv-coordinator /opt/kv-coordinator
RUN useradd --uid 10001 --user-group --no-create-home --home-dir /tmp --shell /usr/sbin/nologin kv-coordinator
# Only /tmp needs to be writable. Tokenizers that are given by a hub name are downloaded there.
ENV PATH=/opt/kv-coordinator/bin:$PATH HOME=/tmp PYTHONUNBUFFERED=1
USER 10001:10001
WORKDIR /tmp
EXPOSE 8080 8081 13333
ENTRYPOINT ["kv-coordinator"]
CMD ["serve", "--config", "/etc/kv-coordinator/config.yaml"]

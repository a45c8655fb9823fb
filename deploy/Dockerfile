# The gateway, which is also Ray's head and worker. From the repository's root:
#   docker build --file deploy/Dockerfile --tag saltgate .
#   docker build --file deploy/Dockerfile --tag saltgate:cuda --build-arg DEVICE=cuda .
ARG BASE=python:3.11.14-slim-bookworm
ARG DEVICE=cpu


FROM ${BASE} AS build
RUN apt-get update \
 && apt-get install --yes --no-install-recommends g++ \
 && rm -rf /var/lib/apt/lists/*
WORKDIR /source
# Dependencies first, so that a change to the code does not download torch again.
COPY pyproject.toml constraints.txt ./
RUN pip install --no-cache-dir --constraint constraints.txt uv \
 && python -m venv --without-pip /opt/saltgate
# The image is read-only when it runs, so each process would compile what it imports again.
ENV VIRTUAL_ENV=/opt/saltgate UV_CONSTRAINT=constraints.txt UV_COMPILE_BYTECODE=1 UV_NO_CACHE=1
# The usual torch for Linux brings its own CUDA libraries.
ARG DEVICE
RUN if [ "$DEVICE" = cpu ]; then export UV_TORCH_BACKEND=cpu; fi \
 && uv pip install --requirements pyproject.toml --extra ray
COPY . .
# An install goes on without the C++ kernels, but an image should not.
RUN uv pip install --no-deps . \
 && /opt/saltgate/bin/python -I -c "import saltgate.engine.kernels.cpu._native"


FROM ${BASE} AS cpu


FROM ${BASE} AS cuda
# Triton compiles a launcher in C for each kernel when it first runs.
RUN apt-get update \
 && apt-get install --yes --no-install-recommends gcc libc6-dev \
 && rm -rf /var/lib/apt/lists/*
# Some clusters mount the driver at that path.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility LD_LIBRARY_PATH=/usr/local/nvidia/lib64


FROM ${DEVICE}
# Links, because KubeRay may start a login shell, which resets the PATH.
RUN apt-get update \
 && apt-get install --yes --no-install-recommends tini \
 && rm -rf /var/lib/apt/lists/* \
 && groupadd --gid 10001 saltgate \
 && useradd --uid 10001 --gid 10001 --home-dir /var/lib/saltgate --shell /usr/sbin/nologin saltgate \
 && install --directory --owner 10001 --group 10001 --mode 700 /var/lib/saltgate \
 && ln --symbolic /opt/saltgate/bin/saltgate /opt/saltgate/bin/ray /usr/local/bin/
COPY --from=build /opt/saltgate /opt/saltgate
ENV SALTGATE_HOST=0.0.0.0 \
    SALTGATE_DATA_DIR=/var/lib/saltgate \
    HOME=/var/lib/saltgate \
    HF_HOME=/var/lib/saltgate/huggingface \
    HF_HUB_DISABLE_TELEMETRY=1 \
    RAY_USAGE_STATS_ENABLED=0
# Every command reads a saltgate.toml that is mounted here.
WORKDIR /etc/saltgate
USER 10001:10001
VOLUME /var/lib/saltgate
EXPOSE 8000
# tini reaps what a killed worker or engine leaves behind.
ENTRYPOINT ["tini", "--", "saltgate"]
CMD ["serve"]

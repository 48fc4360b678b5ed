# One image for every role. From the top of the repository, with docker, podman or buildah:
#   docker build -f docker/Dockerfile -t fedcl:cpu .
#   docker build -f docker/Dockerfile -t fedcl:cuda --build-arg TORCH=cuda .
ARG BASE=docker.io/library/python:3.11-slim-bookworm

FROM ${BASE} AS build
RUN python -m venv /opt/fedcl
ENV PATH=/opt/fedcl/bin:$PATH PIP_NO_CACHE_DIR=1
WORKDIR /src
COPY constraints.txt ./

# PyTorch has a step of its own, so that a change to fedcl does not install it again. PyPI's build
# brings the CUDA libraries. Its dependencies come with fedcl's, since the CPU index may lack them.
ARG TORCH=cpu
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
RUN case "$TORCH" in \
        cpu) set -- --no-deps --index-url "$TORCH_INDEX" ;; \
        cuda) set -- ;; \
        cu[0-9]*) set -- --index-url "${TORCH_INDEX%/*}/$TORCH" ;; \
        *) echo "TORCH is cpu, cuda or a version such as cu126, not $TORCH" >&2; exit 1 ;; \
    esac \
    && python -m pip install --no-compile --constraint constraints.txt "$@" torch

COPY pyproject.toml README.md LICENSE ./
COPY scenarios scenarios
COPY strategies strategies
COPY fedcl fedcl
# No run uses the libraries' own tests, their C++ headers, or the installer that Flower brings.
# Bytecode is written last, because the image's user cannot write it and imports would be slow.
RUN python -m pip install --no-compile --constraint constraints.txt ".[encoders]" \
    && cd /opt/fedcl/lib/python*/site-packages \
    && rm -rf torch/include torch/test pyarrow/include /opt/fedcl/bin/uv /opt/fedcl/bin/uvx \
    && find torch/bin -type f ! -name torch_shm_manager -delete \
    && find numpy pandas pyarrow scipy sklearn sympy networkx -type d -name tests -prune \
        -exec rm -rf {} + \
    && { python -m compileall -qq -j 0 . || true; }

FROM ${BASE} AS runtime
# A new named volume takes the owner of the folder that it covers. Else it would be root's.
RUN useradd --uid 1000 --user-group --no-create-home --home-dir /tmp fedcl \
    && install -d -o fedcl -g fedcl /certs /data /runs /state
COPY --from=build /opt/fedcl /opt/fedcl
# HOME and USER serve a container that runs under its operator's uid, which has no account here.
# With FEDCL_IN_IMAGE, a container that was given a GPU does not fall back to the CPU.
ENV PATH=/opt/fedcl/bin:$PATH \
    HOME=/tmp \
    USER=fedcl \
    PYTHONUNBUFFERED=1 \
    FEDCL_DATA=/data \
    HF_HOME=/data/huggingface \
    FEDCL_IN_IMAGE=1 \
    FLWR_TELEMETRY_ENABLED=0 \
    FLWR_DISABLE_UPDATE_CHECK=1
USER 1000:1000
WORKDIR /runs
ENTRYPOINT ["fedcl"]
CMD ["--help"]

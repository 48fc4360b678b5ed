# One image for every role. From the top of the repository:
#   docker build -f docker/Dockerfile -t fedcl:cpu .
#   docker build -f docker/Dockerfile -t fedcl:cuda --build-arg TORCH=cuda .
ARG BASE=python:3.11-slim-bookworm
ARG TORCH=cpu

FROM ${BASE} AS venv
RUN python -m venv /opt/fedcl
ENV PATH=/opt/fedcl/bin:$PATH
WORKDIR /src
COPY constraints.txt ./

# PyTorch has a stage of its own, so that a change to fedcl does not install it again.
FROM venv AS torch-cpu
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
# That index may lack the pinned versions of torch's dependencies. They come with fedcl's.
RUN --mount=type=cache,target=/root/.cache/pip \
    python -m pip install --constraint constraints.txt --no-deps --index-url "$TORCH_INDEX" torch

# PyPI's torch brings the CUDA libraries with it, and the host lends the driver.
FROM venv AS torch-cuda
RUN --mount=type=cache,target=/root/.cache/pip \
    python -m pip install --constraint constraints.txt torch

FROM torch-${TORCH} AS build
COPY pyproject.toml README.md LICENSE ./
COPY scenarios scenarios
COPY strategies strategies
COPY fedcl fedcl
RUN --mount=type=cache,target=/root/.cache/pip \
    python -m pip install --constraint constraints.txt .

FROM ${BASE} AS runtime
# A new named volume takes the owner of the folder that it covers. Else it would be root's.
RUN useradd --uid 1000 --user-group --no-create-home --home-dir /tmp fedcl \
    && install -d -o fedcl -g fedcl /certs /data /runs /state
COPY --from=build /opt/fedcl /opt/fedcl
# HOME and USER serve a container that runs under its operator's uid, which has no account here.
ENV PATH=/opt/fedcl/bin:$PATH \
    HOME=/tmp \
    USER=fedcl \
    PYTHONUNBUFFERED=1 \
    FEDCL_DATA=/data \
    FLWR_TELEMETRY_ENABLED=0 \
    FLWR_DISABLE_UPDATE_CHECK=1
USER 1000:1000
WORKDIR /runs
ENTRYPOINT ["fedcl"]
CMD ["--help"]

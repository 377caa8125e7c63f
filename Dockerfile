# Three images: `slim` runs the registry, the store, the gateway and a worker in front of an outside engine.
# `worker` runs everything on a CPU, and `worker-gpu` on an NVIDIA GPU.
#
# Docker's classic builder must be able to build them. It lacks `RUN --mount` and `COPY --chmod`,
# and it builds every stage above the target, so the stages go from small to large.

FROM python:3.12-slim AS base
ENV PIP_NO_CACHE_DIR=1 PYTHONUNBUFFERED=1 XDG_CACHE_HOME=/cache XDG_DATA_HOME=/data
# New volumes take their owner from these folders. They stay empty, because Docker fails when
# containers that start together each copy files into one volume.
RUN useradd --uid 10001 --create-home tokenloom && install -d -o tokenloom /cache /mesh /data /store
ENTRYPOINT ["tokenloom"]

# The images copy only what this stage makes. So their dependencies stay cached until the lists
# change, and no file keeps the mode that it has in the clone, which user 10001 may be unable to read.
FROM base AS build
COPY . /src
RUN list='import sys, tomllib; p = tomllib.load(sys.stdin.buffer)["project"]; print(*p["dependencies"], *p["optional-dependencies"].get("tokenizer", []), sep="\n")' \
    && python -c "$list" < /src/packaging/slim/pyproject.toml > /slim.txt \
    && python -c "$list" < /src/pyproject.toml > /full.txt
RUN pip install --no-deps --root /slim /src/packaging/slim \
    && pip install --no-deps --root /full /src \
    && install -D -m 644 -t /scripts /src/deploy/healthcheck.py /src/deploy/check_keys.sh

FROM base AS slim
COPY --from=build /slim.txt /opt/requirements.txt
RUN pip install -r /opt/requirements.txt
COPY --from=build /slim /
COPY --from=build /scripts /opt
USER 10001
CMD ["gateway"]

FROM base AS worker
# PyPI's torch brings gigabytes of CUDA libraries.
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
RUN pip install torch==2.13.0 --index-url "$TORCH_INDEX"
COPY --from=build /full.txt /opt/requirements.txt
RUN pip install -r /opt/requirements.txt
COPY --from=build /full /
COPY --from=build /scripts /opt
USER 10001
CMD ["serve", "--host", "0.0.0.0"]

FROM base AS worker-gpu
# Triton compiles a launcher in C at run time, against the base image's Python headers.
RUN apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/*
RUN pip install torch==2.13.0
COPY --from=build /full.txt /opt/requirements.txt
RUN pip install -r /opt/requirements.txt
COPY --from=build /full /
COPY --from=build /scripts /opt
# Some Kubernetes services mount the driver under /usr/local/nvidia, and do not run ldconfig.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility LD_LIBRARY_PATH=/usr/local/nvidia/lib64 \
    TRITON_CACHE_DIR=/cache/triton CUDA_CACHE_PATH=/cache/cuda
USER 10001
CMD ["serve", "--host", "0.0.0.0"]

# The default target.
FROM worker

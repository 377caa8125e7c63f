# Two images: `slim` runs the registry and the gateway, and `worker` runs everything.

FROM python:3.12-slim AS base
ENV PIP_NO_CACHE_DIR=1 PYTHONUNBUFFERED=1
RUN useradd --create-home tokenloom && install -d -o tokenloom /home/tokenloom/.cache
ENTRYPOINT ["tokenloom"]

FROM base AS slim
RUN --mount=target=/src pip install /src/packaging/slim
USER tokenloom
CMD ["gateway"]

FROM base AS worker
# PyPI's torch brings gigabytes of CUDA libraries.
RUN pip install torch==2.13.0 --index-url https://download.pytorch.org/whl/cpu
RUN --mount=target=/src pip install /src
USER tokenloom
CMD ["serve", "--host", "0.0.0.0"]

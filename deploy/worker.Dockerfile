# The worker, on vLLM's official image. From the repository's root:
#   docker build -f deploy/worker.Dockerfile -t surecall-worker:0.1.0 .
ARG BASE=vllm/vllm-openai:v0.36.0
FROM ${BASE}

# Without the vllm extra, so that the image keeps its own builds of vLLM and torch.
RUN --mount=type=bind,target=/src \
    uv pip install --system --no-cache --constraint /src/constraints.txt /src

# Downloaded weights and compiled kernels are stored under HOME.
RUN install -d -o 2000 -g 0 -m 770 /cache
USER 2000:0
WORKDIR /cache
# The working directory may hold checkpoints, and nothing is to be imported from there.
ENV HOME=/cache PYTHONSAFEPATH=1
EXPOSE 8001
ENTRYPOINT ["surecall"]

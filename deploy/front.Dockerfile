# The frontend, without torch or vLLM. From the repository's root:
#   docker build -f deploy/front.Dockerfile -t surecall-front:0.1.0 .
ARG BASE=python:3.11-slim
FROM ${BASE}

RUN --mount=type=bind,target=/src \
    pip install --no-cache-dir --constraint /src/constraints.txt "/src[traces]"

# The user and group of vLLM's image, so that both can read one weights directory.
RUN useradd --uid 2000 --gid 0 --no-create-home surecall && install -d -o 2000 -g 0 -m 770 /data /cache
USER 2000:0
WORKDIR /data
ENV HOME=/cache
EXPOSE 8000
ENTRYPOINT ["surecall"]

# From the repository's root: docker build -f docker/Dockerfile -t gptclf .
ARG BASE_IMAGE=python:3.11-slim-bookworm
FROM ${BASE_IMAGE}

# KubeRay's probes call wget.
RUN apt-get update \
    && apt-get install -y --no-install-recommends wget \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --create-home --uid 1000 gptclf \
    && install -d -o gptclf /store

WORKDIR /app
COPY constraints.txt ./
RUN python3 -m venv /opt/venv && /opt/venv/bin/pip install --no-cache-dir -c constraints.txt torch

COPY pyproject.toml README.md LICENSE /src/
COPY gptclf /src/gptclf
COPY regression /src/regression
RUN /opt/venv/bin/pip install --no-cache-dir -c constraints.txt /src && rm -r /src
COPY jobs jobs
COPY serve serve

USER 1000
# Without this file, `ray start --head` asks cloud metadata addresses which cloud it is on.
RUN echo '{}' > /home/gptclf/ray_bootstrap_config.yaml
ENV PATH=/opt/venv/bin:$PATH \
    GPTCLF_STORE=/store \
    RAY_USAGE_STATS_ENABLED=0 \
    RAY_USAGE_STATS_REPORT_URL=http://127.0.0.1:9 \
    THP_MEM_ALLOC_ENABLE=1
CMD ["gptclf", "run"]

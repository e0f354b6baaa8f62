# From the repository's root: docker build -f docker/Dockerfile -t gptclf .
# docs/containers.md lists the build arguments.
ARG BASE_IMAGE=python:3.14.8-slim-bookworm

FROM ${BASE_IMAGE} AS dependencies
ARG PIP_CERT
ARG PIP_FIND_LINKS
ARG PIP_INDEX_URL
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1 PATH=/opt/venv/bin:$PATH
WORKDIR /src
COPY docker/requirements.lock constraints.txt ./
RUN python3 -m venv /opt/venv && pip install --no-deps -r requirements.lock
# Only PyTorch's own index has the CPU build. The CUDA build brings its libraries as wheels, so
# both variants have the same base image.
ARG VARIANT=cpu
ARG TORCH_CPU_INDEX=https://download.pytorch.org/whl/cpu
RUN case "$VARIANT" in \
        cpu) source="--index-url=$TORCH_CPU_INDEX" ;; \
        cuda) source="" ;; \
        *) echo "VARIANT must be cpu or cuda" >&2; exit 1 ;; \
    esac \
    && pip install -c constraints.txt -c requirements.lock $source torch \
    && found=$(python -c 'import torch; print("cuda" if torch.version.cuda else "cpu")') \
    && if [ "$found" != "$VARIANT" ]; then \
        echo "VARIANT is $VARIANT, but pip chose torch's $found build" >&2; exit 1; \
    fi

FROM dependencies AS package
ARG PIP_CERT
ARG PIP_FIND_LINKS
ARG PIP_INDEX_URL
COPY pyproject.toml README.md LICENSE ./
COPY gptclf gptclf
COPY regression regression
RUN pip wheel --no-deps --wheel-dir /wheels .

# On the same layers, so that a change to gptclf neither copies nor ships the dependencies again.
FROM dependencies
# KubeRay's own probes call wget, and its commands may run in a login shell, which resets PATH.
# Without ray_bootstrap_config.yaml, `ray start --head` asks cloud metadata addresses where it is.
RUN apt-get update \
    && apt-get install -y --no-install-recommends wget \
    && rm -rf /var/lib/apt/lists/* \
    && echo 'PATH=/opt/venv/bin:$PATH' > /etc/profile.d/gptclf.sh \
    && useradd --create-home --uid 1000 gptclf \
    && echo '{}' > /home/gptclf/ray_bootstrap_config.yaml \
    && install -d -o gptclf -g gptclf /store
COPY --from=package /wheels /opt/wheel
ENV HOME=/home/gptclf \
    GPTCLF_STORE=/store \
    RAY_USAGE_STATS_ENABLED=0 \
    RAY_USAGE_STATS_REPORT_URL=http://127.0.0.1:9 \
    THP_MEM_ALLOC_ENABLE=1 \
    GOMP_SPINCOUNT=10000
# Otherwise torch compiles some CUDA operators on first use, and there is no C compiler here.
ENV TORCH_DISABLE_NATIVE_JIT=1
# GKE mounts NVIDIA's driver here, and leaves it to the image to look there.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64
# `pip check` fails if the lock has fallen behind pyproject.toml.
RUN pip install --no-index --no-deps /opt/wheel/*.whl && pip check
WORKDIR /app
COPY jobs jobs
COPY serve serve
USER 1000:1000

ARG BAKE
ARG HF_ENDPOINT
ARG HF_HUB_DISABLE_XET
ARG SSL_CERT_FILE
RUN [ -z "$BAKE" ] \
    || python -c 'import os, gptclf.model.hub as hub; hub.locate_base(os.environ["BAKE"])'
CMD ["gptclf", "run", "--address", "local"]

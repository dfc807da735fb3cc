# The image of every pod in deploy/rayjob.yaml. Build it from the root of the checkout:
#   docker build --file deploy/Dockerfile --tag REGISTRY/boxscore .
# torch's wheels contain the CUDA libraries, so a GPU node needs only the NVIDIA driver and device plugin.
FROM python:3.14-slim

# KubeRay's health probes can use wget.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends wget \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --create-home --uid 1000 ray

# Jobs run in the directory where Ray was started.
WORKDIR /opt/boxscore
COPY pyproject.toml requirements.lock README.md LICENSE ./
COPY pipelines pipelines
COPY src src
RUN pip install --no-cache-dir --constraint requirements.lock .
COPY jobs jobs

ENV RAY_USAGE_STATS_ENABLED=0
USER 1000

# One image for the head and the workers. Build it from the repository's root:
#   docker build --file conf/cluster/Dockerfile --tag REGISTRY/capsnet-pipeline:TAG .
# PyTorch's wheels bring the CUDA libraries, and the node provides the driver.
FROM python:3.11.7-slim-bookworm

# torch.compile and Triton call a compiler.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ \
    && rm -rf /var/lib/apt/lists/*

WORKDIR /usr/src/capsnet-pipeline
COPY pyproject.toml constraints.txt README.md LICENSE ./
COPY capsnet capsnet
COPY pipeline pipeline
COPY conf conf
# MLflow needs boto3 if its server does not proxy the artifacts in S3.
RUN pip install --no-cache-dir --constraint constraints.txt . boto3

RUN useradd --create-home --uid 1000 capsnet
USER 1000
WORKDIR /home/capsnet
# Some Kubernetes providers mount the NVIDIA driver's libraries in this directory.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64 \
    RAY_USAGE_STATS_ENABLED=0

# From the checkout's root: docker build -f docker/Dockerfile -t megatron-mmdata .
ARG BASE_IMAGE=nvcr.io/nvidia/pytorch:26.06-py3
FROM ${BASE_IMAGE}

ARG MMDATA_CUDA_ARCHS="80 90 100"
COPY . /opt/megatron-mmdata
WORKDIR /opt/megatron-mmdata
RUN MMDATA_CUDA_ARCHS="${MMDATA_CUDA_ARCHS}" bash docker/install.sh
WORKDIR /workspace

# An image in which a job installs nothing at its start, so it can run with no network:
#
#     docker build -t my-jobsdk entrypoints
#
# jobsdk's own source is not in it. Every job brings that along.
ARG BASE_IMAGE=public.ecr.aws/deep-learning-containers/pytorch:2.13-cu133-amzn2023-sagemaker
FROM ${BASE_IMAGE}

COPY requirements.txt /opt/jobsdk/requirements.txt
RUN ["python3", "-m", "pip", "install", "--no-cache-dir", "--no-deps", "--requirement", "/opt/jobsdk/requirements.txt"]

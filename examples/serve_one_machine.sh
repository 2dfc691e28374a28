#!/usr/bin/env bash
# Two pipeline stages on one machine. Each has a GPU, half the layers and the cores near its GPU.
# With no GPU, each has half the cores. Further arguments go to `vllm serve`.
set -euo pipefail

exec vllm serve "${MODEL:-ibm-granite/granite-3.1-1b-a400m-instruct}" --moe-backend hybrid \
  --pipeline-parallel-size 2 --distributed-executor-backend ray "$@"

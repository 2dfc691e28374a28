#!/usr/bin/env bash
# A pipeline stage on each machine of a Ray cluster. Each needs this package, and MODEL under the
# same name. Use a private network: vLLM's workers do not authenticate each other.
#
#   on the first machine:  serve_cluster.sh head OWN_ADDRESS
#   on each other one:     serve_cluster.sh join OWN_ADDRESS HEAD_ADDRESS
#   on the first again:    serve_cluster.sh serve OWN_ADDRESS STAGES [vllm serve's arguments]
set -euo pipefail

role=${1:?head, join or serve} own=${2:?the address of this machine} port=${RAY_PORT:-6379}
# Every token waits for Ray's workers, and the experts may be meant to fill the RAM.
export RAY_worker_niceness=0 RAY_memory_monitor_refresh_ms=0 VLLM_HOST_IP=$own
node=(--node-ip-address "$own" --object-store-memory 200000000)
# vLLM gives each stage one of Ray's GPUs. A machine with none offers a logical one.
nvidia-smi -L >/dev/null 2>&1 || node+=(--num-gpus 1)
# Gloo would go by the machine's name, which often stands for the loopback address.
interface=$(ip -o address show to "$own" | awk '{ print $2; exit }')
[ "$role" = serve ] || export GLOO_SOCKET_IFNAME=${GLOO_SOCKET_IFNAME:-${interface:?none has $own}}

case $role in
  head) exec ray start --head --port "$port" --include-dashboard false "${node[@]}" "${@:3}" ;;
  join) exec ray start --address "${3:?the address of the head}:$port" "${node[@]}" "${@:4}" ;;
  serve)
    RAY_ADDRESS=$own:$port exec vllm serve "${MODEL:-ibm-granite/granite-3.1-1b-a400m-instruct}" \
      --moe-backend hybrid --distributed-executor-backend ray \
      --pipeline-parallel-size "${3:?the number of stages}" "${@:4}"
    ;;
  *) echo "The first argument is head, join or serve." >&2; exit 2 ;;
esac

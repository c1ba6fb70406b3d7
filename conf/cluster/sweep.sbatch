#!/usr/bin/env bash
# Runs `capsnet sweep ARGS` on a Ray cluster of the allocated nodes. See docs/clusters.md.
#   sbatch --nodes=2 --cpus-per-task=16 --gpus-per-node=4 conf/cluster/sweep.sbatch ARGS
#SBATCH --job-name=capsnet
#SBATCH --ntasks-per-node=1
#SBATCH --signal=B:USR1@180
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

# Starts Ray on this node, prints the head's address, and runs until stdin is closed.
# The node named $1 is the head. The others first read its address from stdin.
run_ray_node() {
  if [[ $SLURMD_NODENAME == "$1" ]]; then
    free_port=$(python -Ic 'import socket; print(socket.create_server(("", 0)).getsockname()[1])')
    options=(--head --include-dashboard=false --port=0 --ray-client-server-port="$free_port")
  else
    read -r address || return 0
    options=(--address="$address")
  fi
  # Port 0 selects a free port, so that jobs can share a node.
  options+=(--min-worker-port=0 --max-worker-port=0 --dashboard-agent-listen-port=0)
  options+=(--num-cpus="$SLURM_CPUS_ON_NODE" --num-gpus="${SLURM_GPUS_ON_NODE:-0}")
  bytes=$((${SLURM_MEM_PER_NODE:-${SLURM_MEM_PER_CPU:-0} * SLURM_CPUS_ON_NODE} << 20))
  ((bytes == 0)) || options+=(--memory=$((bytes * 7 / 10)) --object-store-memory=$((bytes * 3 / 10)))

  for _ in 1 2 3; do # Ray's fixed start timeout of 30 s can expire on a busy node
    directory=$(mktemp -d /tmp/ray-XXXXXXXX) # not $TMPDIR: a socket's path has a length limit
    # When its stdin closes, the cleanup process kills Ray's processes and deletes the directory.
    # It is detached so that it outlives a killed task, and the last `cat` waits for it.
    {
      CAPSNET_RAY_SESSION=$directory SPT_NOENV=1 \
        ray start "${options[@]}" --temp-dir="$directory" </dev/null >/dev/null 3>&- &&
        echo "$(<"$directory/ray_current_cluster")" >&3 && cat
    } | setsid --fork env --ignore-signal=TERM python -P -m pipeline.cluster.cleanup "$directory" |
      cat && return
  done 3>&1
  return 1
}

count_epochs() {
  python -P -m pipeline.commands.sweep_id_file
}

if ! command -v capsnet >/dev/null; then
  echo "capsnet is not on the PATH. Activate its environment before calling sbatch." >&2
  exit 127
fi
unset RAY_ADDRESS
RAY_AUTH_TOKEN=$(od -An -N32 -tx1 /dev/urandom | tr -d ' \n')
export RAY_AUTH_TOKEN RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0
export RAY_enable_worker_prestart=false RAY_prestart_worker_first_driver=false
export RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=$((SLURM_JOB_NUM_NODES > 1)) # 0 listens on loopback only
((${SLURM_GPUS_ON_NODE:-0})) || export CUDA_VISIBLE_DEVICES=

# capsnet writes its sweep's id to this file, and resumes that sweep if the file exists.
export CAPSNET_SWEEP_ID_FILE=${CAPSNET_HOME:-capsnet-runs}/jobs/$SLURM_CLUSTER_NAME-$SLURM_JOB_ID
((${SLURM_RESTART_COUNT:-0})) || rm -f "$CAPSNET_SWEEP_ID_FILE" # Slurm reuses job ids

trap 'echo "The time limit is too short to start the sweep. Raise --time." >&2; exit 1' USR1
initial_epoch_count=$(count_epochs)
coproc srun --nodes="$SLURM_JOB_NUM_NODES" --ntasks="$SLURM_JOB_NUM_NODES" --ntasks-per-node=1 \
  --cpu-bind=none --export=ALL --kill-on-bad-exit --unbuffered \
  bash -o pipefail -c "$(declare -f run_ray_node); run_ray_node $SLURMD_NODENAME"
srun_pid=$! srun_input=${COPROC[1]} srun_output=${COPROC[0]}
for ((index = 0; index < SLURM_JOB_NUM_NODES; index++)); do
  read -r -u "$srun_output" address || { echo "Ray did not start on every node." >&2 && exit 1; }
  ((index > 0)) || echo "$address" >&"$srun_input"
done

RAY_ADDRESS=$address capsnet sweep "$@" &
driver_pid=$!
set +e
is_out_of_time=0
trap 'is_out_of_time=1; kill -TERM "$driver_pid"' USR1
trap : TERM # Slurm sends SIGTERM to capsnet too, and a second one would abort its shutdown
while kill -0 "$driver_pid" 2>/dev/null; do wait "$driver_pid"; done # a signal ends `wait` early
wait "$driver_pid"
exit_code=$?
exec {srun_input}>&-
wait "$srun_pid"

if ((is_out_of_time && exit_code != 0)); then
  if (($(count_epochs) > initial_epoch_count)); then
    echo "The time limit is near. Requeueing job $SLURM_JOB_ID to resume the sweep." >&2
    scontrol requeue "$SLURM_JOB_ID"
  else
    echo "No epoch finished within the time limit, so the job is not requeued. Raise --time." >&2
  fi
fi
exit "$exit_code"

#!/usr/bin/env bash
# The job of github-actions.yml on one node. Near the time limit it stops, is queued again, and resumes.
#   sbatch slurm.sbatch MODEL RECIPE ORG
# Submit it from a shared folder that holds recipes/ and data/, with mlaquant on the PATH, after 'hf auth login'.
#SBATCH --job-name=mlaquant
#SBATCH --nodes=1
#SBATCH --gpus-per-node=1
#SBATCH --cpus-per-task=16
#SBATCH --mem=64G
#SBATCH --time=4:00:00
#SBATCH --signal=B:TERM@120
#SBATCH --requeue
#SBATCH --open-mode=append
set -u
model=${1:?Give MODEL RECIPE ORG} recipe=${2:?Give MODEL RECIPE ORG} org=${3:?Give MODEL RECIPE ORG}
name=$(basename -- "${model%@*}")-$recipe

launcher=(mlaquant)
if [ "${SLURM_GPUS_ON_NODE:-1}" -gt 1 ]; then
  launcher=(torchrun --nproc-per-node "$SLURM_GPUS_ON_NODE")
  launcher+=(--rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1 -m mlaquant)
fi

# In the background, since bash runs a trap only between commands.
"${launcher[@]}" quantize "$model" "out/$name" --recipe "recipes/$recipe.yaml" --overwrite \
  --report "reports/$name.html" --junit "reports/$name.xml" --push "$org/$name" --push-overwrite &
job=$! stopped=
trap 'stopped=yes; kill -TERM "$job"' TERM
wait "$job"
status=$?
[ -n "$stopped" ] || exit "$status"

trap '' TERM
wait "$job"
status=$?
# scancel sends SIGTERM too, but a job that was cancelled is no longer RUNNING.
if [ "$status" -ne 0 ] && [ "$(squeue --noheader --jobs "$SLURM_JOB_ID" --format %T)" = RUNNING ]; then
  scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"

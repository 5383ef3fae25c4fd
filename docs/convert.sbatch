#!/usr/bin/env bash
# Runs any writing command of kconv in parts, and joins them. For example:
#
#   sbatch --ntasks=16 convert.sbatch quantize Kimi-K2-Thinking k2.gguf --type Q4_K_M --split-max-size 10G
#
# If the job runs out of time, submit it again with as many tasks.
#SBATCH --job-name=kconv
#SBATCH --ntasks=4
#SBATCH --cpus-per-task=16
#SBATCH --mem-per-cpu=128M
set -u

srun --kill-on-bad-exit=0 --cpus-per-task="$SLURM_CPUS_PER_TASK" kconv "$@" --part auto ||
  echo "A part failed, and the last run will do what it left." >&2
kconv "$@"

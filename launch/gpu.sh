#!/usr/bin/env bash
# Sets up for this machine's NVIDIA driver, and runs on all its GPUs. Flags go to jaxprobe run.
set -euo pipefail
root=$(dirname "$0")/..
if ! drivers=$(nvidia-smi --query-gpu=driver_version --format=csv,noheader); then
  echo "gpu.sh: nvidia-smi finds no GPU. Install NVIDIA's driver, or run on the CPU." >&2
  exit 1
fi
if ((${drivers%%.*} >= 580)); then cuda=cuda13; else cuda=cuda12; fi
"$root/launch/setup.sh" "$cuda"
exec "$root/.venv/bin/jaxprobe" run --platform=gpu "$@"

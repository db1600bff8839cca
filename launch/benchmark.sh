#!/usr/bin/env bash
# Sets up and runs the benchmark. Further flags go to jaxprobe benchmark.
set -euo pipefail
root=$(dirname "$0")/..
"$root/launch/setup.sh" benchmark
exec "$root/.venv/bin/jaxprobe" benchmark "$@"

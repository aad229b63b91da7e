#!/usr/bin/env bash
# Install into .venv-demo and run the demo.
set -euo pipefail
source "$(dirname "$0")/environment.sh"
enter_environment .venv-demo transformers
exec tuned-kernels demo

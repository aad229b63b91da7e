#!/usr/bin/env bash
# Install into .venv and run the tests. Arguments go to pytest.
set -euo pipefail
source "$(dirname "$0")/environment.sh"
enter_environment "${VENV:-.venv}" dev
exec pytest --numprocesses auto --maxprocesses 8 "$@"

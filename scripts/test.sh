#!/usr/bin/env bash
# Install into .venv and run the tests, but for those marked `integration`. Arguments go to pytest, and -m "" runs all.
set -euo pipefail
source "$(dirname "$0")/environment.sh"
enter_environment "${VENV:-.venv}" "${EXTRAS:-dev}"
exec pytest --numprocesses auto --maxprocesses 8 -m "not integration" "$@"

# Sourced by demo.sh and test.sh.

# Make the virtual environment $1 at the top of the checkout, install the project with the extras $2, and activate it.
enter_environment() {
    local python="${PYTHON:-python3}" pins="${PINS:-.ci/versions.txt}"
    cd "$(dirname "${BASH_SOURCE[0]}")/.."
    if ! "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))'; then
        echo "tuned-kernels needs Python 3.11 or later: name one in PYTHON" >&2
        exit 1
    fi
    [ -x "$1/bin/pip" ] || "$python" -m venv "$1"
    source "$1/bin/activate"
    if ! cat pyproject.toml "$pins" | cmp -s - "$1/installed-$2.txt"; then
        echo "Installing into $1 ..." >&2
        pip install --quiet --requirement "$pins" --editable ".[$2]"
        # A GPU build of torch has brought its own Triton, which must stay. A CPU build brings none.
        if ! python -c 'import importlib.util, sys; sys.exit(not importlib.util.find_spec("triton"))'; then
            pip install --quiet --requirement "$pins" --editable ".[$2,triton]"
        fi
        cat pyproject.toml "$pins" > "$1/installed-$2.txt"
    fi
}

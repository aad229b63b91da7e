# Sourced by demo.sh and test.sh.

# Make the virtual environment $1 at the top of the checkout, install the project with the extra $2, and activate it.
enter_environment() {
    local python="${PYTHON:-python3}" pins="${PINS:-.ci/versions.txt}"
    cd "$(dirname "${BASH_SOURCE[0]}")/.."
    if ! "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))'; then
        echo "tuned-kernels needs Python 3.11 or later: name one in PYTHON" >&2
        exit 1
    fi
    [ -x "$1/bin/pip" ] || "$python" -m venv "$1"
    source "$1/bin/activate"
    if ! cat pyproject.toml "$pins" | cmp -s - "$1/installed.txt"; then
        echo "Installing into $1 ..." >&2
        # In one command, so that a torch which needs a certain Triton gets it.
        pip install --quiet --requirement "$pins" --editable ".[$2]"
        cat pyproject.toml "$pins" > "$1/installed.txt"
    fi
}

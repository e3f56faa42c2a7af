# shellcheck shell=bash
# A private Python environment for the example clients and their linters. Needs set_up to have run.

readonly VENV=$PWD/target/venv
readonly PYTHON=$VENV/bin/python

# need_python_packages REQUIREMENTS_FILE...
need_python_packages() (
    local file installed
    mkdir -p "${VENV%/*}"
    # `make test` and `make lint` may run at once.
    exec 9>"$VENV.lock"
    flock 9

    # An upgrade of the system's Python breaks the environments that were made from it.
    "$PYTHON" -c 'import pip' 2>/dev/null || python3 -m venv --clear "$VENV"
    for file; do
        installed=$VENV/${file##*/}
        cmp -s "$file" "$installed" && continue
        say "Installing $file"
        "$PYTHON" -m pip install --quiet --disable-pip-version-check --requirement "$file"
        cp "$file" "$installed"
    done
)

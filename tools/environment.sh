# Runs a program from a virtual environment. tools/run and tools/test set $root to the checkout and source this file.

# run_installed VENV REQUIREMENT PROGRAM [ARG...]
# Replaces this process with PROGRAM from the virtual environment VENV, which is first made or updated if need be.
run_installed() {
    venv=$1 requirement=$2 program=$3
    shift 3
    # After a successful install, make_environment.py writes the file `stamp`. It holds the requirement, the path of the
    # checkout and a copy of setup.cfg. If all three are unchanged, the environment is up to date.
    if [ -x "$venv/bin/python" ] && [ -x "$venv/bin/$program" ] &&
        { printf '%s\n' "$requirement" "$root"; cat "$root/setup.cfg"; } 2>/dev/null | cmp -s - "$venv/stamp"; then
        exec "$venv/bin/$program" "$@"
    fi
    for python in python3 python3.14 python3.13 python3.12 python3.11; do
        if "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' </dev/null >/dev/null 2>&1; then
            exec "$python" -I "$root/tools/make_environment.py" "$root" "$venv" "$requirement" "$program" "$@"
        fi
    done
    version=$(python3 --version 2>/dev/null) || version="no python3"
    echo "shardsched needs Python 3.11 or later, but PATH has $version." >&2
    exit 2
}

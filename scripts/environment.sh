# Usage: source environment.sh [EXTRA]
# Changes to the checkout, and activates a .venv there in which the project and its optional EXTRA are installed.
# shellcheck shell=bash
cd "$(dirname "${BASH_SOURCE[0]}")/.." || exit
python_version=$(<.python-version)

has_required_version() {
    [[ $("$1" -c 'import sys; print("%d.%d" % sys.version_info[:2])' 2>/dev/null) == "$python_version" ]]
}

find_python() {
    local candidate
    for candidate in "${PYTHON:-}" "python$python_version" python3 python "$(uv python find 2>/dev/null)"; do
        if has_required_version "$candidate"; then
            echo "$candidate"
            return
        fi
    done
    echo "Python $python_version is required: run 'uv python install $python_version', or set PYTHON to its path." >&2
    return 2
}

if ! has_required_version .venv/bin/python; then
    python=$(find_python) || exit
    "$python" -m venv --clear .venv
fi

# The stamp includes the checkout's path, because an editable installation breaks when the checkout moves.
stamp=$(pwd -P && cat setup.cfg)
stamp_file=.venv/installed-${1:-base}
if [[ ! -f $stamp_file || $(<"$stamp_file") != "$stamp" ]]; then
    echo "Installing tvm-npu into .venv; this takes a minute or two." >&2
    .venv/bin/python -m pip install --quiet --disable-pip-version-check --editable ".${1:+[$1]}"
    echo "$stamp" | tee "$stamp_file" >.venv/installed-base
fi
export PATH="$PWD/.venv/bin:$PATH"

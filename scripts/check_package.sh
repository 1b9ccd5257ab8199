#!/usr/bin/env bash
# Install the committed tree in every way and with every supported version, outside the checkout. It needs uv.
#
#     scripts/check_package.sh installs PYTHON    # the sdist, a wheel from it, and a git URL each run the main job
#     scripts/check_package.sh oldest PYTHON      # the tests, with the oldest libraries that the package allows
#     scripts/check_package.sh newest PYTHON      # and with the newest
#
# Further arguments go to pytest.
set -euo pipefail
checkout=$(cd "$(dirname "$0")/.." && pwd)
check=${1:?installs, oldest or newest} python=${2:?which Python}
shift 2

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
unset PYTHONDONTWRITEBYTECODE PYTHONPATH

git clone --quiet "$checkout" clone
uv build --quiet --python "$python" --out-dir dist clone # The wheel is built from the sdist.
sdist=$(echo "$scratch"/dist/*.tar.gz) wheel=$(echo "$scratch"/dist/*.whl)
# Without the sources, so that only what is installed can be imported.
mkdir unpacked && tar -xzf "$sdist" -C unpacked --strip-components 1 && rm -r unpacked/mmreplay*

if [ "$check" = installs ]; then
    for source in "file://$sdist" "file://$wheel" "git+file://localhost$checkout"; do
        "$python" -m venv --clear venv
        venv/bin/pip install --quiet --disable-pip-version-check "mmreplay[gymnasium] @ $source"
        venv/bin/python unpacked/scripts/demo.py | tail -n 1
        venv/bin/mmreplay --version
        test -f venv/lib/*/site-packages/mmreplay/py.typed
    done
    exit
fi

: >pins
if [ "$check" = oldest ]; then
    uv pip compile --quiet --python "$python" --resolution lowest-direct --only-binary :all: --no-deps \
        --no-annotate --extra gymnasium clone/pyproject.toml -o pins
fi
uv venv --quiet --python "$python" venv
uv pip install --quiet --python venv --constraint pins "mmreplay[test] @ file://$wheel" pytest-xdist
uv pip list --quiet --python venv | grep -E '^(numpy|zarr|numcodecs|fsspec|click|rich|gymnasium) '
cd unpacked
../venv/bin/python -m pytest -q -n 2 --dist worksteal "$@"

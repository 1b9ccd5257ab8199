#!/usr/bin/env bash
# The tests of what depends on the system, against the mmreplay that is installed. Arguments go to pytest.
#
#     pip install WHEEL gymnasium hypothesis pillow pytest pytest-timeout pytest-xdist
#
# PYTHON names the interpreter, if that is not `python`.
set -euo pipefail
checkout=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
# Without the sources, so that only what is installed can be imported.
cp -R "$checkout"/{tests,scripts,docs,pyproject.toml} "$scratch"
cd "$scratch"
"${PYTHON:-python}" -m pytest -q -m "" tests/kernel tests/engine/{durability,repair} tests/engine/copies/test_snapshots.py \
    tests/engine/live/test_{file_systems,processes,renaming}.py tests/fields/test_packed.py \
    tests/releases/test_archives.py tests/sampling/test_priorities.py tests/api/test_{buffer,task,writer}.py "$@"

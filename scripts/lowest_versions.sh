#!/usr/bin/env bash
# Tests the checkout with the lowest version of each dependency that pyproject.toml allows. It needs uv.
#
#     scripts/lowest_versions.sh            # all groups
#     scripts/lowest_versions.sh core       # no extra: the tests of scripts/core_tests.sh
#     scripts/lowest_versions.sh tables     # the extra "formats": text tables through DuckDB
#     scripts/lowest_versions.sh torch ray  # those extras: a loader's workers; a sharded buffer
#
# PyTorch takes 5 GB of disk, most of it for CUDA's libraries. Ray's tests need network namespaces.
set -euo pipefail
checkout=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
unset PYTHONDONTWRITEBYTECODE PYTHONPATH MMREPLAY_TEST_EXTRAS

# The lowest Python too: old releases have no wheels for a newer one.
uv build --quiet --python 3.11 --out-dir dist "$checkout"
# Without the sources, so that only what is installed can be imported.
cp -R "$checkout"/{tests,scripts,docs,README.md,pyproject.toml} .

# Makes the environment, with the given options of `uv pip compile`, and prints the versions that it pins.
install() {
    rm -rf venv lowest.txt
    uv venv --quiet --python 3.11 venv
    . venv/bin/activate
    uv pip compile --quiet --resolution lowest-direct --only-binary :all: --no-deps --no-annotate --no-header \
        "$@" "$checkout/pyproject.toml" --output-file lowest.txt
    paste -s -d ' ' lowest.txt
    uv pip install --quiet --requirement lowest.txt dist/*.whl \
        gymnasium hypothesis pillow pytest pytest-timeout pytest-xdist
}

if [ $# = 0 ]; then
    set -- core tables torch ray
fi
failed=()
for group; do
    case $group in
    core)
        install
        tests=("$checkout/scripts/core_tests.sh")
        ;;
    tables)
        install --extra formats
        uv pip install --quiet --constraint lowest.txt pandas
        tests=(env MMREPLAY_TEST_EXTRAS=1 python -m pytest -q tests/formats/test_tables.py)
        ;;
    torch)
        install --extra torch
        tests=(python -m pytest -q tests/integrations/test_torch.py)
        ;;
    ray)
        install --extra ray
        tests=(python -m pytest -q -m slow tests/integrations/test_ray.py::test_the_interface)
        ;;
    *)
        echo "choose among core, tables, torch and ray, not $group" >&2
        exit 2
        ;;
    esac
    "${tests[@]}" || failed+=("$group")
done
if [ ${#failed[@]} != 0 ]; then
    echo "failed: ${failed[*]}" >&2
    exit 1
fi

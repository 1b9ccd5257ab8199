#!/usr/bin/env bash
# Run tests on a kernel built with AddressSanitizer and UBSan. The checkout's own build is left alone.
#
#     pip install ".[test]" Cython setuptools
#     scripts/sanitize.sh [PYTEST ARGUMENTS]      # default: all, the slow ones too
#
# With the runtime of GCC 12, a forked child hangs if another thread was in the sanitizer's allocator at the fork.
# A new one takes that lock first: set SANITIZER_LIB to its folder, such as the lib of conda-forge's libsanitizer.
set -euo pipefail
cd "$(dirname "$0")/.."

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cp -r mmreplay tests scripts docs setup.py pyproject.toml README.md LICENSE "$scratch"
cd "$scratch"
rm -f mmreplay/_kernel/*.so

flags="-fsanitize=address,undefined -fno-sanitize-recover=all -fno-omit-frame-pointer"
MMREPLAY_CFLAGS="-O1 -g1 $flags" LDFLAGS="$flags" python setup.py --quiet build_ext --inplace

# Python's own allocator would hide overruns. It never frees everything, so leaks are not looked for.
export PYTHONMALLOC=malloc PYTHONPATH="$scratch"
# Noting where each block came from takes half as long again. ASAN_OPTIONS=malloc_context_size=30 brings it back.
export ASAN_OPTIONS="detect_leaks=0:allocator_may_return_null=1:malloc_context_size=0:${ASAN_OPTIONS:-}"
# The sanitizer looks for C++'s exceptions and for crypt when it starts. PyTorch and the FTP server load them later.
LD_PRELOAD=$(
    for name in libasan.so libubsan.so libstdc++.so.6 libcrypt.so.1; do
        cc ${SANITIZER_LIB:+-B "$SANITIZER_LIB"} -print-file-name=$name
    done | xargs
)
export LD_PRELOAD
python -c "import mmreplay._kernel.core as core; assert b'__asan_report' in open(core.__file__, 'rb').read()"
# All runs slower. Tests that bound memory are left out, because the sanitizer keeps what was freed and maps terabytes.
MMREPLAY_TEST_PATIENCE_S=600 python -m pytest -q --capture=sys --timeout 900 -m "" \
    -k "not (memory_stays_flat or soak or larger_than_the_address_space or fuzzers_run)" "$@"

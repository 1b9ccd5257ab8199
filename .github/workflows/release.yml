# This workflow has been checked by actionlint, and has not been run.
name: release

on:
  pull_request:
  push:
    branches: [main]
    tags: ["v*"]

permissions:
  contents: read

jobs:
  build:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: |
            3.11
            3.12
            3.13
      - run: pip install uv auditwheel patchelf wheel
      - run: python scripts/build_wheels.py --python python3.11 --python python3.12 --python python3.13
      - uses: actions/upload-artifact@v4
        with:
          name: dist
          path: dist

  test:
    needs: build
    strategy:
      fail-fast: false
      matrix:
        runner: [ubuntu-latest, ubuntu-24.04-arm, macos-latest, macos-15-intel]
        python: ["3.11", "3.12", "3.13"]
    runs-on: ${{ matrix.runner }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - uses: actions/download-artifact@v4
        with:
          name: dist
          path: dist
      - run: pip install --no-index --no-deps --only-binary mmreplay --find-links dist mmreplay
      - run: pip install "mmreplay[gymnasium,images]" hypothesis pillow pytest pytest-timeout pytest-xdist
      - run: python scripts/demo.py
      - run: scripts/core_tests.sh

  test-musl:
    needs: build
    strategy:
      fail-fast: false
      matrix:
        runner: [ubuntu-latest, ubuntu-24.04-arm]
        python: ["3.11", "3.12", "3.13"]
    runs-on: ${{ matrix.runner }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/download-artifact@v4
        with:
          name: dist
          path: dist
      # Some dependencies have no wheels for musl, so they need a compiler there.
      - run: |
          docker run --rm -v "$PWD:/project" -w /project "python:${{ matrix.python }}-alpine" sh -ec '
            apk add bash build-base
            pip install --no-index --no-deps --only-binary mmreplay --find-links dist mmreplay
            pip install "mmreplay[gymnasium]" hypothesis pillow pytest pytest-timeout pytest-xdist
            scripts/core_tests.sh'

  publish:
    if: startsWith(github.ref, 'refs/tags/v')
    needs: [test, test-musl]
    runs-on: ubuntu-latest
    environment: pypi
    permissions:
      id-token: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          name: dist
          path: dist
      - name: The tag must be the package's version
        run: test -f "dist/mmreplay-${GITHUB_REF_NAME#v}.tar.gz"
      - uses: pypa/gh-action-pypi-publish@release/v1

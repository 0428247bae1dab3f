# Builds the wheel, the tarball and the .deb for x86-64 and arm64. A tag such as v0.1.0 also drafts a release with them.
name: release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  build:
    strategy:
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm]
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - run: rustup default 1.95
      - run: deploy/wheel/build dist
      - name: Check that the tag is the version
        if: github.ref_type == 'tag'
        run: ls "dist/gpulore-${GITHUB_REF_NAME#v}-$(uname -m)-linux.tar.gz"
      - name: Record with the wheel on a clone of RHEL 8
        run: |
          docker run --rm --volume "$PWD:/source:ro" almalinux:8 sh -ec '
            dnf --quiet --assumeyes install gcc python39
            PYTHON=python3.9 /source/deploy/wheel/check /source/dist/*.whl'
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.runner }}
          path: dist/
          if-no-files-found: error

  draft:
    if: github.ref_type == 'tag'
    needs: build
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v5
        with:
          merge-multiple: true
      - run: sha256sum gpulore* > SHA256SUMS
      - run: gh release create "$GITHUB_REF_NAME" --draft --generate-notes gpulore* SHA256SUMS
        env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}

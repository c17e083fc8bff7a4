#!/usr/bin/env bash
# The workflows' test needs actionlint: the one on PATH, else conda-forge's in .test_cache/tools.
# With --optional, a machine that can get neither is told so and passes.
set -euo pipefail
cd "$(dirname "$0")/.."

if command -v actionlint >/dev/null || [ -x .test_cache/tools/bin/actionlint ]; then
    exit 0
elif command -v micromamba >/dev/null; then
    micromamba create --quiet --yes --prefix "$PWD/.test_cache/tools" \
        --override-channels --channel conda-forge actionlint
else
    echo "The workflows cannot be checked without actionlint. Put it on PATH (see" \
        "https://github.com/rhysd/actionlint), or install micromamba, which then fetches it." >&2
    [ "${1:-}" = --optional ]
fi

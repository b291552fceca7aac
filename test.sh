#!/usr/bin/env bash
# Install what the tests need, then run them. Arguments go to pytest; `--long` runs the slow ones.
set -euo pipefail
cd "$(dirname "$0")"

long=() which=(--numprocesses auto --dist loadfile --no-loadscope-reorder)
if [ "${1:-}" = --long ]; then
  long=(--long) which=(-m long)
  shift
fi
if ! cmp -s pyproject.toml .venv/installed.toml; then
  ./install.sh --prefix .venv --dev --no-demo
  cp pyproject.toml .venv/installed.toml
fi
PATH=$(.ci/tools "${long[@]}"):$PATH
# Each sandbox starts several interpreters, which would otherwise compile the source every time.
.venv/bin/python -m compileall -q certs config gateway runner
exec .venv/bin/pytest "${which[@]}" "$@"

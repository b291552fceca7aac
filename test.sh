#!/usr/bin/env bash
# Install what the tests need, then run them. Arguments go to pytest; `--long` runs the slow ones.
set -euo pipefail
shopt -s inherit_errexit
cd "$(dirname "$0")"

install_project() {
  cmp -s pyproject.toml .venv/installed.toml && return
  ./install.sh --prefix .venv --dev --no-demo
  cp pyproject.toml .venv/installed.toml
}

# A pipeline, so that the two install side by side and Ctrl-C stops both.
PATH=$(install_project >&2 | .ci/tools):$PATH
which=(--numprocesses auto --dist loadfile --no-loadscope-reorder)
if [ "${1:-}" = --long ]; then
  .ci/tools --long >/dev/null
  which=(-m long)
  shift
fi
# Each sandbox starts several interpreters, which would otherwise compile the source every time.
.venv/bin/python -m compileall -q certs config gateway runner tools
exec .venv/bin/pytest "${which[@]}" "$@"

#!/usr/bin/env bash
# Install what the tests need, then run them. `--quick` runs the pure layers and a smoke run, and
# `--long` the slow tests. Other arguments go to pytest.
set -euo pipefail
shopt -s inherit_errexit
cd "$(dirname "$0")"

# install_project STAMP [FLAGS OF install.sh]
install_project() {
  cmp -s pyproject.toml .venv/installed.toml || cmp -s pyproject.toml ".venv/$1.toml" && return
  ./install.sh --prefix .venv --dev --no-demo "${@:2}"
  cp pyproject.toml ".venv/$1.toml"
}

# One more than the cores, since many tests wait.
which=(--numprocesses $(($(nproc) + 1)) --dist loadfile --no-loadscope-reorder)
if [ "${1:-}" = --quick ]; then
  install_project quick --extras quick >&2
  which+=(tests/config tests/certs tests/gateway/http tests/runner/plan tests/test_demo.py)
  shift
else
  # A pipeline, so that the two install side by side and Ctrl-C stops both.
  PATH=$(install_project installed >&2 | .ci/tools):$PATH
fi
if [ "${1:-}" = --long ]; then
  .ci/tools --long >/dev/null
  which=(-m long)
  shift
fi
# Each sandbox starts several interpreters, which would otherwise compile the source every time.
.venv/bin/python -m compileall -q certs config gateway runner tools
exec .venv/bin/pytest "${which[@]}" "$@"

#!/usr/bin/env bash
# Install this checkout outside the workspace, where no sandbox can write, and say where it is.
set -euo pipefail

case "$INPUT_INSTALL" in
true)
  prefix="$RUNNER_TEMP/sandbox-gateway"
  # A job may use the Action more than once.
  [ -x "$prefix/bin/sandbox-run" ] || bash "$GITHUB_ACTION_PATH/install.sh" --prefix "$prefix" --no-demo --no-compile
  bin="$prefix/bin"
  ;;
false)
  if ! launcher=$(command -v sandbox-run); then
    echo "::error::install is false, and sandbox-run is not on PATH"
    exit 125
  fi
  bin=$(dirname "$(readlink -f "$launcher")")
  ;;
*)
  echo "::error::install must be true or false"
  exit 125
  ;;
esac
echo "bin=$bin" >>"$GITHUB_OUTPUT"

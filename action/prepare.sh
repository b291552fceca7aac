#!/usr/bin/env bash
# Give a hosted runner what a sandbox needs. A runner of your own is only examined, never changed.
set -euo pipefail

if [ "${RUNNER_ENVIRONMENT:-}" = github-hosted ]; then
  sudo modprobe veth
  # A job has no login session, so no user manager that would delegate a cgroup for its limits.
  sudo loginctl enable-linger "$(id -u)"
  sudo systemctl start "user@$(id -u).service"
fi
"$SANDBOX_BIN/sandbox-run" --doctor

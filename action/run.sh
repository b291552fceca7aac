#!/usr/bin/env bash
# Verify the sandbox, run the script in it, and publish how that ended.
set -euo pipefail

script=$INPUT_RUN
if [ -z "$script" ] || [[ ! $INPUT_PATCH =~ ^(true|false)$ ]]; then
  echo "::error::run must hold a script, and patch must be true or false"
  exit 125
fi

kept=$(mktemp -d "$RUNNER_TEMP/sandbox-gateway-run.XXXXXX")
echo "directory=$kept" >>"$GITHUB_OUTPUT"
flags=(--result-json "$kept/result.json")
[ -z "$INPUT_POLICY" ] || flags+=(--policy "$INPUT_POLICY")
more=(--audit-log "$kept/audit.jsonl")
[ "$INPUT_PATCH" = false ] || more+=(--patch-out "$kept/changes.patch")

# The runner obeys lines such as ::add-mask:: in a step's output, until it reads this token again.
# The token is in no exported variable and no argument, so the sandbox cannot learn it.
unset token
token=$(od -An -N32 -tx1 /dev/urandom | tr -d ' \n')
exec 2>&1 # Two streams could be read out of order, which would put output after the token.
echo "::stop-commands::$token"

# The runner cancels a job by signalling this shell alone.
sandboxed() {
  "$SANDBOX_BIN/sandbox-run" "$@" </dev/null &
  local child=$! status=0
  trap 'kill -TERM "$child" 2>/dev/null || true' INT TERM
  wait "$child" || status=$?
  while kill -0 "$child" 2>/dev/null; do wait "$child" || status=$?; done
  trap - INT TERM
  return "$status"
}

status=0
sandboxed "${flags[@]}" --verify &&
  sandboxed "${flags[@]}" "${more[@]}" -- bash --noprofile --norc -eo pipefail -c "$script" ||
  status=$?
if [ -s "$kept/audit.jsonl" ]; then
  "$SANDBOX_BIN/sandbox-gateway" audit report "$kept/audit.jsonl" -o "$kept/report.html" || true
fi
printf '\n::%s::\n' "$token"

# Only a word or a number is taken from the result: its messages can quote the sandbox.
field() {
  sed -nE "s/^  \"$1\": \"?([a-z0-9-]+)\"?,?\$/\1/p" "$kept/result.json" 2>/dev/null | grep -vx null ||
    echo "$2"
}
reason=$(field reason failed)
refused=$(field refused 0)
{
  echo "exit-code=$status"
  echo "reason=$reason"
  echo "refused=$refused"
  echo "audit-hash=$(field audit_hash '')"
  if [ -s "$kept/changes.patch" ]; then echo changed=true; else echo changed=false; fi
} >>"$GITHUB_OUTPUT"
echo "Sandbox: $reason, exit status $status, $refused refused." >>"$GITHUB_STEP_SUMMARY"
exit "$status"

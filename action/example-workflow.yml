# An agent works with no right to write. A second job, on another machine, opens the pull request.
name: Agent

on:
  workflow_dispatch:
    inputs:
      task:
        description: What the agent should do
        required: true

permissions: {}

jobs:
  agent:
    runs-on: ubuntu-24.04
    permissions:
      contents: read
    outputs:
      changed: ${{ steps.sandbox.outputs.changed }}
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - run: sudo npm install --global --prefix /usr/local @anthropic-ai/claude-code
      - id: sandbox
        uses: OWNER/sandbox-gateway@COMMIT
        env:
          ANTHROPIC_API_KEY: ${{ secrets.ANTHROPIC_API_KEY }}
          TASK: ${{ inputs.task }}
        with:
          policy: .github/sandbox-policy.yaml
          patch: true
          run: claude --dangerously-skip-permissions -p "$TASK"

  pull-request:
    needs: agent
    if: needs.agent.outputs.changed == 'true'
    runs-on: ubuntu-24.04
    permissions:
      contents: write
      pull-requests: write
    steps:
      - uses: actions/checkout@v5
      - uses: actions/download-artifact@v5
        with:
          name: sandbox-gateway
          path: ${{ runner.temp }}/run
      # The patch is the agent's work, so this job runs nothing from the tree.
      - name: Open the pull request
        env:
          GH_TOKEN: ${{ github.token }}
        run: |
          git switch -c "agent/$GITHUB_RUN_ID"
          git apply --index --exclude='.github/*' "$RUNNER_TEMP/run/changes.patch"
          git -c user.name=agent -c user.email=agent@example.invalid commit -m "Apply run $GITHUB_RUN_ID"
          git push origin HEAD
          gh pr create --draft --fill --head "agent/$GITHUB_RUN_ID"

name: sandbox-gateway
description: Run an agent or any command in a sealed sandbox, and keep its audit log

inputs:
  run:
    description: The bash script to run inside
    required: true
  policy:
    description: The policy file. With none, the workspace is writable and there is no network
    default: ""
  working-directory:
    description: Where the script starts, and where the policy's relative paths do
    default: .
  patch:
    description: With true, work on a copy of the workspace and keep the changes as changes.patch
    default: "false"
  artifact:
    description: The name of the artifact for the audit log, report, result and patch. Empty for none
    default: sandbox-gateway
  install:
    description: With false, use the sandbox-run that is already on PATH
    default: "true"

outputs:
  reason:
    description: How the run ended, such as exited, time-limit, quarantined or failed
    value: ${{ steps.run.outputs.reason }}
  exit-code:
    description: The exit status of sandbox-run
    value: ${{ steps.run.outputs.exit-code }}
  refused:
    description: How many actions the policy refused
    value: ${{ steps.run.outputs.refused }}
  changed:
    description: Whether there is a patch with changes in it, as true or false
    value: ${{ steps.run.outputs.changed }}
  audit-hash:
    description: The audit log's closing hash
    value: ${{ steps.run.outputs.audit-hash }}
  directory:
    description: The folder that holds the artifact's files
    value: ${{ steps.run.outputs.directory }}

# Inputs reach the scripts as variables, never as script text.
runs:
  using: composite
  steps:
    - id: install
      name: Install
      shell: bash
      env:
        INPUT_INSTALL: ${{ inputs.install }}
      run: bash "$GITHUB_ACTION_PATH/action/install.sh"

    - id: prepare
      name: Prepare the runner
      shell: bash
      env:
        SANDBOX_BIN: ${{ steps.install.outputs.bin }}
      run: bash "$GITHUB_ACTION_PATH/action/prepare.sh"

    - id: run
      name: Verify the sandbox and run
      shell: bash
      working-directory: ${{ inputs.working-directory }}
      env:
        SANDBOX_BIN: ${{ steps.install.outputs.bin }}
        INPUT_RUN: ${{ inputs.run }}
        INPUT_POLICY: ${{ inputs.policy }}
        INPUT_PATCH: ${{ inputs.patch }}
      run: exec bash "$GITHUB_ACTION_PATH/action/run.sh"

    - id: keep
      name: Keep the audit log
      if: always() && inputs.artifact != '' && steps.run.outputs.directory != ''
      uses: actions/upload-artifact@v4
      with:
        name: ${{ inputs.artifact }}
        path: ${{ steps.run.outputs.directory }}

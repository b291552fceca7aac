"""The `sandbox-gateway` command, the doctor and the harnesses. Nothing here enforces a policy."""

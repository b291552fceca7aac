"""One module for each command of `sandbox-gateway`, with `add_arguments` and `run`."""

"""The Python API. `sandbox_runner` exports its names."""

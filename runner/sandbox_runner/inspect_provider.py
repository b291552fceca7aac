"""The name under which Inspect AI finds its sandbox, which is in `sandbox_tools`."""

from sandbox_tools.harnesses.inspect_ai import *  # noqa: F403

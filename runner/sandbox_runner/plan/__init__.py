"""From a sealed policy and plain facts about the host to mounts, a filter, limits and variables.

Nothing here does I/O: `host` gathers the facts, and `inside` plays the result.
"""

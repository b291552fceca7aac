"""From a sealed policy to mounts, a filter, limits and an environment. No side effects."""

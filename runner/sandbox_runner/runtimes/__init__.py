"""The runtimes. Each plays a plan behind a boundary of its own kind."""

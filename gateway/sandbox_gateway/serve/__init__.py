"""The processes that the data path runs in.

Each has one `Gateway`, and each run that links to it becomes an `Attachment` (see `sandbox`).
`embedded` is one such process for one run. `processes` forks `serve`'s workers, one gateway
each, and replaces those that die. Only `embedded` and what it imports is on a run's start-up
path, so everything else is imported where it is first needed.
"""

"""The processes that the data path runs in.

A `Gateway` is what one process shares between sandboxes: the CA, the dialer, the keys and the
ceiling. Each run that links to it becomes an `Attachment`: a session on the run's own listeners,
a stub resolver, a watcher of stray packets, and a chain in the run's audit log.

`embedded` is one such process for one run. `processes` forks `serve`'s workers, one gateway
each, and replaces those that die. Only `embedded` and what it imports is on a run's start-up
path, so everything else is imported where it is first needed.
"""

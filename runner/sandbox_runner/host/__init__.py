"""The process domain: what a command may call, how much it may use, and how long it may live.

Inside the sandbox, init calls `rlimits`, `privileges` and `seccomp.install` once, in that order,
and `daemons` for the rest of the run. On the host, the supervisor compiles the filter (`seccomp`,
from the tables in `syscalls`), answers and records what it refuses (`refusals`), and holds the
whole tree to its caps (`limits`, on `cgroups` where the host lends one).
"""

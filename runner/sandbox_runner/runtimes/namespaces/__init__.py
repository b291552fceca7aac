"""The `namespaces` runtime.

    supervisor (host) ── keeper (user namespace; both network namespaces)
                            └─ init (pid 1; mount, pid, ipc, uts and cgroup namespaces) ── commands

The keeper is a fresh interpreter, so neither it nor init ever holds the policy or a key. It makes
the namespaces, forks init, and then only waits, out of the sandbox's sight and reach, to kill init
if the supervisor dies.

program.py    the keeper as a program, and how to start it
trial.py      each step on its own, for when a start has failed
keeper.py     what the keeper does, in order
boot.py       what init does before it serves
handle.py     the supervisor's end of the keeper
network.py    the veth, addresses and routes
template.py   a keeper that forks others, for the API; forked.py is the supervisor's end
boundary.py   the runtime, as the supervisor sees it
"""

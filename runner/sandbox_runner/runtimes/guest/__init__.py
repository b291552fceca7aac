"""What the `gvisor` and `microvm` runtimes share: a guest kernel between the command and the host.

    supervisor ── jail ═══ byte stream ═══ agent ── init ── commands
       host       pid 1 of the usual       pid 1 of the guest's kernel
                  namespaces

The jail builds the same root as the `namespaces` runtime does, in the same cgroup and behind the
same veth, and lends all three to runsc or a VMM. In the guest, the agent starts the same init under
the same seccomp filter. So files, network and host resources stay bounded if the guest's kernel
falls, and whatever comes over the stream is hostile.

box.py       the runtime, as the supervisor sees it
jail.py      the steps that both jails take
agent.py     the steps that both agents take
bridge.py    messages and descriptors, carried over the stream
program.py   the interpreter and modules that an agent needs, and no more
"""

"""What the `gvisor` and `microvm` runtimes share: a guest kernel between the command and the host.

    supervisor ── outer sandbox ═══ byte stream ═══ boot module ── init ── commands
       host       the usual namespaces              pid 1 of the guest's kernel

The outer sandbox has the same root, cgroup and veth as the `namespaces` runtime, and lends all
three to runsc or a VMM. In the guest, the boot module starts the same init under the same seccomp
filter. So files, network and host resources stay bounded if the guest's kernel falls, and whatever
comes over the stream is hostile.

boundary.py  the runtime, as the supervisor sees it
outer.py     the steps that both outer sandboxes take
boot.py      the steps that both boot modules take
bridge.py    messages and descriptors, carried over the stream
program.py   the interpreter and modules that a guest needs, and no more
"""

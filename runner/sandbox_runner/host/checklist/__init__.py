"""The escape checklist: nine attempts to get out, all of which must fail before a command starts.

`targets` chooses what to aim at, on the host, so that the policy never enters the sandbox.
`inside.probes` makes the attempts, in a child of init under the command's own controls; it needs
only /proc, and runs as well in gVisor, a VM or a pod. `report` reads the results on the host.

An attempt that gets through does no harm: files are opened and not written, system calls carry
arguments that the kernel rejects, and the gateway dials nothing until the hand-over.
"""

"""The `gvisor` runtime: system calls are served by runsc's kernel, not by the host's.

boundary.py finds runsc, and turns its log into audit events; on the host
bundle.py   the OCI bundle's configuration
outer.py    starts runsc, with no root on the host; pid 1 of the outer sandbox
boot.py     caps the processes and starts init; pid 1 of the guest
"""

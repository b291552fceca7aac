"""The `microvm` runtime: a kernel of the sandbox's own, under QEMU or Firecracker.

boundary.py   chooses the VMM and packs the guest; on the host
kernel.py     finds and unpacks a stock kernel, and orders its modules
initramfs.py  the archive that holds the boot module and those modules
machine.py    one description of the VM, as QEMU's arguments or Firecracker's configuration
outer.py      confines the VMM and starts it; pid 1 of the outer sandbox
network.py    the tap, and the route from it to the gateway
image.py      the sandbox's files as a block image, for Firecracker
copyback.py   what changed on that image, found in the guest and applied in the outer sandbox
boot.py       mounts the files and starts init; pid 1 of the guest
"""

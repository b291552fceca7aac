"""Pid 1 of the outer sandbox: confine itself as a command would be, then start the VMM."""

import json
import os
import select
import socket
import threading

from sandbox_gateway.link import wire
from sandbox_runner import linux
from sandbox_runner.inside.confine import confine
from sandbox_runner.inside.mounts import attach
from sandbox_runner.inside.steps import step
from sandbox_runner.runtimes.guest.layout import ROOT, layout
from sandbox_runner.runtimes.guest.outer import Outer, seal
from sandbox_runner.runtimes.microvm import copyback, image, network
from sandbox_runner.runtimes.microvm.machine import (
    Machine,
    firecracker_configuration,
    qemu_arguments,
)

_BOOT_SECONDS = 600


def main(channel: socket.socket) -> None:
    outer = Outer(channel)
    plan, fds = outer.plan, outer.fds
    on_image = plan["vmm"] == "firecracker"
    outer.build_root(ROOT, plan["programs"], () if "devices" in fds else plan["devices"])
    if "devices" in fds:
        with step("give the VMM its devices"):
            os.makedirs("/dev/lent")
            attach(fds["devices"], "/dev/lent")
            for path in plan["devices"]:
                os.makedirs(os.path.dirname(path), exist_ok=True)
                os.symlink(f"/dev/lent/{os.path.basename(path)}", path)
    with step("make the guest's network device"):
        network.make_tap("/dev/net/tun", plan["machine"]["address"], plan["edge"])
        listener = socket.create_server((network.OUTER_ADDRESS, network.PORT))

    opened = {name: fds[name] for name in ("kernel", "initramfs", "image") if name in fds}
    paths = {name: f"/proc/self/fd/{fd}" for name, fd in opened.items()}
    machine = Machine(kernel=paths["kernel"], initramfs=paths["initramfs"], **plan["machine"])
    with step("describe the sandbox's files to the guest"):
        parts = layout(ROOT, plan["scratch"], every=on_image)
        if on_image:
            mkfs = image.mkfs_arguments(ROOT, paths["image"], *image.measure(ROOT))
            with open("/firecracker.json", "x") as file:
                json.dump(firecracker_configuration(machine, paths["image"]), file)
        seal("/")

    changes, receiver = socket.socketpair()
    if on_image and os.fork() == 0:
        _receive_changes(outer, receiver)
    confine(outer.plan["controls"])  # From here on, we have what a command would have, and no more.
    if on_image:
        receiver.close()
        outer.run([plan["mkfs"], *mkfs], keep=[fds["image"]])
        arguments = ["--no-api", "--config-file", "/firecracker.json"]
    else:
        arguments = qemu_arguments(machine, ROOT)
    vmm = linux.pidfd_open(outer.start([plan["program"], *arguments], keep=opened.values()))
    for fd in opened.values():
        os.close(fd)

    # One connection, taken before any command runs. After it, nothing listens here.
    with listener:
        ready = select.select([listener.fileno(), vmm], [], [], _BOOT_SECONDS)[0]
        if listener.fileno() not in ready:
            raise outer.failure("the guest did not boot")
        stream = listener.accept()[0]
    stream.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    wire.send(stream, {"parts": parts, "pins": plan["pins"], "on_image": on_image})
    # A VMM that dies closes no connection of its guest's.
    threading.Thread(target=_hang_up, args=(vmm, stream), daemon=True).start()
    outer.carry(stream.fileno(), changes)


def _hang_up(vmm: int, stream: socket.socket) -> None:
    select.select([vmm], [], [])
    stream.shutdown(socket.SHUT_RD)


def _receive_changes(outer: Outer, lane: socket.socket) -> None:
    """In a process of its own, whose root is the sandbox's."""
    try:
        linux.close_range(3, lane.fileno() - 1)
        linux.close_range(lane.fileno() + 1)
        os.chroot(ROOT)
        os.chdir("/")
        confine(outer.plan["controls"])
        while True:
            with open(wire.receive(lane)[1][0], "rb") as source:
                wire.send(lane, {"failures": copyback.apply(source)})
    finally:
        os._exit(0)

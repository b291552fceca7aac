"""The `microvm` runtime, as the supervisor sees it."""

import math
import os
import re
import select
import stat
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack

from sandbox_gateway.link import wire
from sandbox_gateway.link.client import EDGE_ADDRESS, SANDBOX_ADDRESS
from sandbox_gateway.link.events import Event
from sandbox_policy.sealed import MIB, Limits, Policy
from sandbox_runner import linux
from sandbox_runner.errors import SandboxError
from sandbox_runner.host import store
from sandbox_runner.host.streams import ready
from sandbox_runner.inside import mounts
from sandbox_runner.inside.steps import step
from sandbox_runner.runtimes.guest.boundary import (
    GuestBoundary,
    find_program,
    hear,
    is_writable,
    memory_file,
    tell,
)
from sandbox_runner.runtimes.microvm import kernel
from sandbox_runner.runtimes.microvm.initramfs import write_initramfs
from sandbox_runner.runtimes.plan import Plan

_VMM, _ACCEL = "SANDBOX_MICROVM_VMM", "SANDBOX_MICROVM_ACCEL"
_PROGRAMS = {"firecracker": "firecracker", "qemu": "qemu-system-x86_64"}
_MODULES = {
    "firecracker": ("virtio_mmio", "virtio_net", "virtio_blk", "crc32c_generic", "ext4"),
    "qemu": ("virtio_mmio", "virtio_net", "9pnet_virtio", "9p"),
}
_GUEST_MEMORY = 192 * MIB  # For the guest's kernel and the boot module.
_VMM_MEMORY, _VMM_TASKS = 384 * MIB, 256
_COPY_BACK_SECONDS = 600.0
_EMULATE = f"to emulate the CPU, which is slow and for tests only, set {_ACCEL}=tcg"


class MicrovmBoundary(GuestBoundary):
    runtime = "microvm"
    notifies = True

    _emulated = _copies_back = False
    _lost: Sequence[object] = ()

    def prepare(self, plan: Plan, given: ExitStack) -> tuple[Limits, wire.Message, dict[str, int]]:
        policy, caps = plan.policy, plan.policy.process.limits
        self._emulated = _emulated()
        vmm, program = _choose_vmm(policy, self._emulated)
        if vmm == "firecracker" and policy.process.root:
            raise SandboxError(
                "Firecracker does not support process.user: root: its block image keeps no owners",
                f"set {_VMM}=qemu",
            )
        guest = kernel.find_kernel()
        if is_writable(guest.image, policy) or is_writable(guest.modules, policy):
            raise SandboxError(
                f"the policy lets the sandbox change its own kernel, {guest.image}",
                "keep the kernel outside filesystem.write",
            )
        modules = kernel.modules(guest, _MODULES[vmm])
        ordered = {f"/modules/{i:02}-{name}": modules[name] for i, name in enumerate(modules)}
        initramfs = memory_file(given)
        write_initramfs(initramfs, {**self.boot_files(), **ordered})
        fds = {
            "initramfs": initramfs.fileno(),
            "kernel": given.enter_context(open(kernel.unpacked(guest), "rb")).fileno(),
        }
        devices = ["/dev/net/tun"] if self._emulated else ["/dev/net/tun", "/dev/kvm"]
        for path in devices:
            if not os.access(path, os.R_OK | os.W_OK):
                raise SandboxError(
                    f"runtime: microvm needs {path}, and this user cannot open it",
                    "load its module (tun, kvm), and join the group that owns it",
                )
        if os.geteuid() == 0:
            fds["devices"] = _own_nodes(devices, given)
        # The guest's kernel keeps a record of 64 bytes for each page.
        memory = (caps.memory + caps.memory // 32 + _GUEST_MEMORY) // MIB
        machine = {
            "cpus": 1 if self._emulated else min(math.ceil(caps.cpu), len(os.sched_getaffinity(0))),
            "mebibytes": memory,
            "emulated_khz": _counter_khz() if self._emulated else 0,
            "address": SANDBOX_ADDRESS,
        }
        particulars: wire.Message = {
            "vmm": vmm,
            "program": program,
            "programs": _installation(program),
            "devices": devices,
            "machine": machine,
            "edge": EDGE_ADDRESS,
            "pins": [each.path for each in plan.tree.guard_mounts if each.kind == "pin"],
        }
        if vmm == "firecracker":
            self._copies_back = True
            particulars["mkfs"] = mkfs = find_program("mkfs.ext4", policy, ["/usr/sbin", "/sbin"])
            if not mkfs:
                raise SandboxError("Firecracker's block image needs mkfs.ext4", "install e2fsprogs")
            particulars["programs"] = [*_installation(program), *_installation(mkfs)]
            fds["image"] = _unnamed_file(given)
        roomier = caps._replace(memory=memory * MIB + _VMM_MEMORY, pids=_VMM_TASKS)
        return roomier, particulars, fds

    def weaker(self) -> Sequence[str]:
        note = f"{_ACCEL}=tcg emulates the CPU, and QEMU does not count that as a security boundary"
        late = "Firecracker copies writes back at the end, so a SIGKILL of the run loses them"
        notes = {note: self._emulated, late: self._copies_back}
        return [*super().weaker(), *(text for text, applies in notes.items() if applies)]

    def watch(self) -> Mapping[int, Callable[[], Iterable[Event]]]:
        return {self.refusals.fileno(): self._rule}

    def ask(self, op: str, seconds: float = 10.0) -> wire.Message:
        copies = op == "freeze" and self._copies_back
        answer = super().ask(
            op, _COPY_BACK_SECONDS if copies else seconds * (6 if self._emulated else 1)
        )
        if copies:
            failures = answer.get("failures", ["the guest did not send them"])
            self._lost = [*self._lost, *failures] if isinstance(failures, list) else [failures]
        return answer

    def destroy(self) -> None:
        try:
            if self._copies_back and self.handed_over:
                self.freeze()  # Which is when the guest sends its changes.
        finally:
            super().destroy()
        lost, self._lost = self._lost, ()
        if lost:
            raise SandboxError("\n  ".join(["some changes were not copied back:", *map(str, lost)]))

    def _rule(self) -> Iterator[Event]:
        """The caller stays blocked until the supervisor has responded to its event."""
        if not ready({self.refusals.fileno(): select.POLLIN}, 0):
            return
        call = hear(self.refusals)
        try:
            arguments = [int(each) for each in call["arguments"]]
            program = str(call["program"])[:16]
            ruling = self.referee.rule(int(call["arch"]), int(call["call"]), arguments, program)
        except (LookupError, OverflowError, TypeError, ValueError):
            raise SandboxError("the guest's report of a refused call made no sense") from None
        yield from self.referee.take_events()
        tell(self.refusals, {"ruling": ruling})


def _emulated() -> bool:
    if (machine := os.uname().machine) != "x86_64":
        raise SandboxError(f"runtime: microvm does not run on {machine}", "use runtime: gvisor")
    accelerator = os.environ.get(_ACCEL) or "kvm"
    if accelerator not in ("kvm", "tcg"):
        raise SandboxError(f"{_ACCEL} is {accelerator!r}", "set it to kvm or tcg, or unset it")
    # Some cloud hosts have a /dev/kvm that needs neither, on which a stock kernel hangs.
    if accelerator == "kvm" and not re.search(r"\b(vmx|svm)\b", linux.read("/proc/cpuinfo")):
        raise SandboxError(
            "runtime: microvm needs KVM, and this CPU offers no VT-x or AMD-V",
            f"turn on (nested) virtualisation, or use runtime: gvisor; {_EMULATE}",
        )
    return accelerator == "tcg"


def _counter_khz() -> int:
    """QEMU passes the host's cycle counter through. On x86, BogoMIPS is twice its rate."""
    found = re.search(r"^bogomips\s*: ([\d.]+)", linux.read("/proc/cpuinfo"), re.M)
    return round(float(found[1]) * 500) if found else 2_000_000


def _choose_vmm(policy: Policy, emulated: bool) -> tuple[str, str]:
    chosen = os.environ.get(_VMM)
    if chosen and chosen not in _PROGRAMS:
        raise SandboxError(f"{_VMM} is {chosen!r}", "set it to qemu or firecracker, or unset it")
    names = [chosen] if chosen else ["qemu"] if emulated else list(_PROGRAMS)
    for name in names:
        if program := find_program(_PROGRAMS[name], policy):
            return name, program
    raise SandboxError(
        f"runtime: microvm needs {' or '.join(_PROGRAMS[name] for name in names)}, "
        "and there is none on PATH outside the writable paths",
        "put it on PATH" if chosen == "firecracker" else "sudo apt-get install qemu-system-x86",
    )


def _installation(program: str) -> list[str]:
    """A program, and the libraries and firmware of the prefix that it is installed under."""
    prefix = os.path.dirname(os.path.dirname(program))
    if not os.path.isdir(f"{prefix}/share/qemu"):
        return [program]
    return [program, *filter(os.path.isdir, (f"{prefix}/lib", f"{prefix}/share/qemu"))]


def _own_nodes(devices: Iterable[str], given: ExitStack) -> int:
    """Root lends its devices to the sandbox's unprivileged user, in a mount that only it sees."""
    with step("lend the VMM its devices", "run as a user in the kvm group"):
        tree = mounts.create("tmpfs", mounts.NOSUID | mounts.NOEXEC, mode="755")
        given.callback(os.close, tree)
        for path in devices:
            name = os.path.basename(path)
            os.mknod(name, stat.S_IFCHR, os.stat(path).st_rdev, dir_fd=tree)
            os.chmod(name, 0o666, dir_fd=tree)
    return tree


def _unnamed_file(given: ExitStack) -> int:
    """On disk, as TMPDIR may not be. It goes with the last process that has it open."""
    fd = os.open(store.directory(), os.O_TMPFILE | os.O_RDWR | os.O_EXCL)
    given.callback(os.close, fd)
    os.fchmod(fd, 0o666)  # The VMM opens it again, perhaps as another user.
    return fd

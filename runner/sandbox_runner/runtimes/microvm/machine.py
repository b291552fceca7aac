"""One description of the VM, as QEMU's arguments or as Firecracker's configuration."""

from typing import Any, NamedTuple

from sandbox_runner.runtimes.microvm.network import GUEST_MAC, TAP

SHARES = ("cached", "live")  # The same directory twice, for the guest to mount in two ways.

# A panic, which the boot module's exit also is, resets the machine at once, and that ends the VMM.
_BOOT = "console=ttyS0 quiet panic=-1 reboot=k pci=off i8042.noaux cryptomgr.notests no_timer_check"


class Machine(NamedTuple):
    cpus: int
    mebibytes: int
    kernel: str
    initramfs: str
    address: str  # The guest's.
    emulated_khz: int  # The rate of an emulated CPU's cycle counter, or 0 under KVM.

    def boot_arguments(self) -> str:
        # On a busy host an emulated kernel fails to measure that rate, and then hangs.
        clock = f" tsc_early_khz={self.emulated_khz} tsc=reliable" if self.emulated_khz else ""
        return f"{_BOOT}{clock} ADDRESS={self.address}"  # The last is for the boot module.


def qemu_arguments(machine: Machine, root: str) -> list[str]:
    """`root` is the one directory that the guest can reach, over 9p."""
    options = [
        ("-machine", "microvm,acpi=on,rtc=on"),
        ("-accel", "tcg,tb-size=128" if machine.emulated_khz else "kvm"),
        ("-cpu", "max" if machine.emulated_khz else "host"),
        ("-smp", str(machine.cpus)),
        ("-m", str(machine.mebibytes)),
        ("-sandbox", "on,obsolete=deny,elevateprivileges=deny,spawn=deny,resourcecontrol=deny"),
        ("-display", "none"),
        ("-serial", "stdio"),
        ("-kernel", machine.kernel),
        ("-initrd", machine.initramfs),
        ("-append", machine.boot_arguments().replace("reboot=k", "reboot=t")),  # No keyboard.
        ("-netdev", f"tap,id=link,ifname={TAP},script=no,downscript=no"),
        ("-device", f"virtio-net-device,netdev=link,mac={GUEST_MAC}"),
    ]
    for tag in SHARES:
        options += [
            ("-fsdev", f"local,id={tag},path={root},security_model=none,multidevs=remap"),
            ("-device", f"virtio-9p-device,fsdev={tag},mount_tag={tag}"),
        ]
    words = (word for option in options for word in option)
    return ["-nodefaults", "-no-user-config", "-no-reboot", *words]


def firecracker_configuration(machine: Machine, image: str) -> dict[str, Any]:
    """The contents of `--config-file`. `image` holds the sandbox's files."""
    return {
        "boot-source": {
            "kernel_image_path": machine.kernel,
            "initrd_path": machine.initramfs,
            "boot_args": machine.boot_arguments(),
        },
        "machine-config": {"vcpu_count": min(machine.cpus, 32), "mem_size_mib": machine.mebibytes},
        "drives": [
            {
                "drive_id": "files",
                "path_on_host": image,
                "is_root_device": False,
                "is_read_only": False,
            }
        ],
        "network-interfaces": [{"iface_id": "link", "host_dev_name": TAP, "guest_mac": GUEST_MAC}],
    }

"""Stands in for Firecracker where there is no KVM: boots the same files, by the same
configuration, in QEMU. A key that it does not know is an error, as it is for Firecracker.
"""

import json
import os
import sys


def boot_source(kernel_image_path, initrd_path, boot_args):
    # QEMU's microvm has no keyboard controller to reset it with.
    boot_args = boot_args.replace("reboot=k", "reboot=t")
    return ["-kernel", kernel_image_path, "-initrd", initrd_path, "-append", boot_args]


def machine(vcpu_count, mem_size_mib):
    return ["-smp", str(vcpu_count), "-m", str(mem_size_mib)]


def drive(drive_id, path_on_host, is_root_device, is_read_only):
    assert not is_root_device and not is_read_only
    backend = f"id={drive_id},file={path_on_host},format=raw,if=none,file.locking=off"
    return ["-drive", backend, "-device", f"virtio-blk-device,drive={drive_id}"]


def interface(iface_id, host_dev_name, guest_mac):
    backend = f"tap,id={iface_id},ifname={host_dev_name},script=no,downscript=no"
    return ["-netdev", backend, "-device", f"virtio-net-device,netdev={iface_id},mac={guest_mac}"]


if __name__ == "__main__":
    assert sys.argv[1:3] == ["--no-api", "--config-file"]
    with open(sys.argv[3]) as file:
        config = json.load(file)
    argv = "/usr/bin/qemu-system-x86_64 -M microvm,rtc=on -accel tcg,tb-size=128 -cpu max".split()
    argv += "-nodefaults -no-user-config -no-reboot -display none -serial stdio".split()
    argv += boot_source(**config.pop("boot-source")) + machine(**config.pop("machine-config"))
    for key, options in (("drives", drive), ("network-interfaces", interface)):
        for each in config.pop(key):
            argv += options(**each)
    assert not config
    os.execv(argv[0], argv)

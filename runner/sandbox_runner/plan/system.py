"""What every sandbox gets without asking: /proc, /dev, and the parts of /etc that tools need."""

from collections.abc import Iterator, Sequence

from sandbox_runner.plan.mounts import Mount

NODES = ("null", "zero", "full", "random", "urandom", "tty")
# Only what distributions ship and administrators do not put secrets in: not pip.conf or npmrc.
_ETC = """
    alternatives ld.so.cache ld.so.conf ld.so.conf.d localtime timezone os-release lsb-release
    debian_version protocols services mime.types magic locale.alias shells inputrc terminfo fonts
    profile bash.bashrc vim manpath.config groff perl R texmf ImageMagick-* chromium.d php
    python3 python3.* java java-* maven/m2.conf maven/logging ssl/openssl.cnf pki/tls/openssl.cnf
    crypto-policies
""".split()
_GENERATED = {
    "/etc/nsswitch.conf": "passwd: files\ngroup: files\nhosts: files dns\n"
    "services: files\nprotocols: files\n",
    "/etc/hostname": "sandbox\n",
}


def kernel_mounts() -> list[Mount]:
    nodes = (Mount("device", f"/dev/{name}", f"/dev/{name}") for name in NODES)
    return [Mount("dev", "/dev"), Mount("proc", "/proc"), *nodes]


def settings(in_etc: Sequence[str]) -> Iterator[str]:
    """The paths without which the host's programs do not run, given the names in its /etc."""
    for entry in _ETC:
        found = [n for n in in_etc if n.startswith(entry[:-1])] if entry[-1] == "*" else [entry]
        yield from (f"/etc/{name}" for name in found)


def generated_files(machine_id: str) -> Iterator[Mount]:
    for path, text in {**_GENERATED, "/etc/machine-id": machine_id + "\n"}.items():
        yield Mount("file", path, text=text)
    yield Mount("link", "/etc/mtab", text="/proc/self/mounts")

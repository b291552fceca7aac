"""The mount at /, when the programs come from an image or a rootfs."""

import os
from contextlib import ExitStack

from sandbox_runner.errors import SandboxError
from sandbox_runner.host import paths, ranges, uses
from sandbox_runner.host.files import Files
from sandbox_runner.host.tools import SYSTEM_PATH
from sandbox_runner.plan.mounts import Mount
from sandbox_runner.workspace import image
from sandbox_runner.workspace.layers import Layers, tmpfs_takes_layers


def root(files: Files, layers: Layers, above: tuple[str, ...], used: ExitStack) -> Mount:
    """An image also sets the variables, the home and the working directory of `files`."""
    wanted, grants = files.policy.filesystem, files.grants
    if (wanted.image and wanted.rootfs) or wanted.programs or "/" in grants.rights:
        raise SandboxError(
            "the policy names more than one source of programs",
            "keep one of filesystem.image, rootfs, programs and `read: [/]`",
        )
    path, tag = image.split(wanted.image) if wanted.image else (wanted.rootfs or "", "")
    if wanted.image and wanted.image.startswith("docker://"):
        from sandbox_runner.workspace import pull  # noqa: PLC0415

        path, tag = pull.layout(wanted.image), pull.TAG
        used.enter_context(uses.using(path))
    found = paths.resolve(path)
    if link := grants.planted(found):
        raise SandboxError(
            f"{path} leads through the link {link}, which a sandbox could have made",
            "name the link's target in the policy",
        )
    files.env["PATH"] = ":".join(SYSTEM_PATH)
    if files.policy.process.root:
        files.env |= {"USER": "root", "LOGNAME": "root"}
    if wanted.rootfs:
        if found.path == "/" or not paths.is_directory(found.path):
            raise SandboxError(f"{path} is not an unpacked image", "correct filesystem.rootfs")
        return Mount("bind", "/", found.path)
    ids = ranges.find() if files.policy.process.root else None
    unpacked = image.load(found.path, tag, used, ids)
    files.env |= unpacked.env
    files.home = os.path.normpath("/" + (unpacked.env.get("HOME") or "/root").lstrip("/"))
    if wanted.home and files.home == "/":  # A folder of the host's must not pass for the image.
        files.home = "/root"
    if unpacked.workdir != "/" or not files.cwd:
        files.cwd = paths.resolve(unpacked.workdir, unpacked.root).path
    layer = ""
    if not (layers.disk or tmpfs_takes_layers()):
        layer = layers.new()
        os.mkdir(f"{layer}/upper")
        files.weaker.append("before Linux 6.6, `scratch` does not cap writes to the image")
    step = Mount("overlay", "/", unpacked.root, True, layer=layer, above=above)
    return step._replace(on_disk=bool(layers.disk))

"""Images for harnesses, built or pulled by buildah, and kept as OCI layouts."""

import asyncio
import json
import os
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from sandbox_runner import SandboxError

_SHOWN = 4000  # Characters, from the end of what a failed step said.
_CORRECT = "correct the task's image"
_FIXES = {"build": f"{_CORRECT}; or, if no RUN step can start, install crun or runc for buildah"}


class Image(NamedTuple):
    reference: str  # For `filesystem.image`.
    user: str | None
    entrypoint: list[str]


async def build(folder: Path, *, fresh: bool) -> Image:
    """Its steps run outside any sandbox, as under `docker build`. buildah caches each of them."""
    # With --layers, a failed step would leave its container mounted.
    flags = ["--force-rm", *(["--no-cache"] if fresh else [])]
    file, context = folder.absolute() / "Dockerfile", folder.absolute()
    with tempfile.NamedTemporaryFile("r") as named:
        await _buildah("build", "--layers", *flags, "--iidfile", named.name, "-f", file, context)
        return await _export(Path(named.name).read_text().strip().removeprefix("sha256:"))


async def pull(name: str) -> Image:
    return await _export(
        (await _buildah("pull", "--quiet", "--policy=missing", "--", name)).strip()
    )


async def _export(identity: str) -> Image:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    layout = cache / "sandbox-gateway" / "built" / identity
    if not layout.exists():
        layout.parent.mkdir(0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=layout.parent) as partial:
            await _buildah("push", "--disable-compression", identity, f"oci:{partial}/layout:task")
            with suppress(OSError):  # Another process was quicker.
                os.rename(f"{partial}/layout", layout)
    settings = json.loads(await _buildah("inspect", "--type=image", identity))["OCIv1"]["config"]
    user = settings.get("User", "").partition(":")[0]
    return Image(f"{layout}:task", user or None, settings.get("Entrypoint") or [])


async def _buildah(step: str, *arguments: str | Path) -> str:
    if not (program := shutil.which("buildah")):
        raise SandboxError(
            "a task's image needs buildah", "install it, as with `apt install buildah`"
        )
    pipe, null = asyncio.subprocess.PIPE, asyncio.subprocess.DEVNULL
    child = await asyncio.create_subprocess_exec(
        program, step, *arguments, stdin=null, stdout=pipe, stderr=pipe
    )
    try:
        out, err = await child.communicate()
    finally:
        if child.returncode is None:  # Cancelled, as by the harness's time limit for a build.
            child.terminate()
            await child.wait()
    if child.returncode:
        said = (out + err).decode(errors="replace")[-_SHOWN:].strip()
        raise SandboxError(f"buildah {step} failed:\n{said}", _FIXES.get(step, _CORRECT))
    return out.decode(errors="replace")

"""`image: docker://…`: skopeo pulls it on the host, with the user's logins, and we seal its digest.

Each digest has an OCI layout of its own in the cache, from which `image` unpacks it.
"""

import fcntl
import hashlib
import json
import os
import re
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress

from sandbox_policy.errors import printable
from sandbox_policy.sealed import Policy, seal
from sandbox_runner.errors import SandboxError
from sandbox_runner.host import paths, rundir, store, tools, uses

PULLED = "pulled-v1"
TAG = "image"  # Of the one image in each layout.
_TAGS = "tags-v1"  # The digest that each tag last had.
_ASK_SECONDS, _ASK_SECONDS_IF_CACHED = 120, 10
# Where skopeo finds logins, registries' settings, proxies and trust.
_SETTINGS = re.compile(
    r"HOME|XDG_(RUNTIME_DIR|CONFIG_HOME)|REGISTRY_AUTH_FILE|DOCKER_CONFIG|CONTAINERS_\w+"
    r"|DBUS_SESSION_BUS_ADDRESS|AWS_\w+|CLOUDSDK_\w+|GOOGLE_APPLICATION_CREDENTIALS"
    r"|SSL_CERT_(FILE|DIR)|(?i:(https?|no)_proxy)"
)
_FIX = "check the name and the network; for a private image, run `skopeo login REGISTRY`"


def pinned(policy: Policy, say: Callable[[str], None]) -> Policy:
    """Bring the policy's image into the cache, and seal the policy again with its digest."""
    reference = policy.filesystem.image or ""
    named, _, digest = reference.partition("@")
    name = re.sub(r":[\w.-]+$", "", named)
    note = f"{store.directory(_TAGS)}/{hashlib.sha256(named.encode()).hexdigest()}"
    exact = f"{name}@{digest or _current(reference, note, say)}"
    with uses.using(place := layout(exact)):
        # Of many runs that start together, one pulls.
        with rundir.locked(f"{place}.lock", fcntl.LOCK_EX, os.O_WRONLY | os.O_CREAT):
            if not os.path.isdir(place):
                say(f"pulling {exact}")
                _pull(exact, place, say)
    if not digest:
        with open(spare := f"{note}.{os.urandom(4).hex()}", "w") as file:
            file.write(exact.partition("@")[2])
        os.rename(spare, note)
    return seal(policy._replace(filesystem=policy.filesystem._replace(image=exact)))


def layout(reference: str) -> str:
    """Where the cache has, or would have, the image of a `pinned` policy."""
    if not (found := re.search(r"@sha256:([0-9a-f]{64})$", reference)):
        raise SandboxError(f"{reference} names no digest", "end it in @sha256: and 64 digits")
    return f"{store.directory(PULLED)}/{found[1]}"


def _current(reference: str, note: str, say: Callable[[str], None]) -> str:
    """The digest that the tag has now, or failing that, the one of our copy."""
    last = os.fsdecode(paths.read(note))
    cached = re.fullmatch(r"sha256:[0-9a-f]{64}", last) and os.path.isdir(layout(f"@{last}"))
    seconds = _ASK_SECONDS_IF_CACHED if cached else _ASK_SECONDS
    argv = ["skopeo", f"--command-timeout={seconds}s", "inspect", "--raw", reference]
    try:
        manifest = tools.run(argv, f"look up {reference}", env=_environment(), seconds=seconds + 5)
    except SandboxError as error:
        if not cached:
            raise SandboxError(printable(error.cause), error.fix or _FIX) from None
        say(f"{printable(error.cause)}; starting from the cached {last}")
        return last
    return f"sha256:{hashlib.sha256(manifest).hexdigest()}"


def _pull(exact: str, place: str, say: Callable[[str], None]) -> None:
    partial = f"{place}.partial"
    if os.path.isdir(partial):
        rundir.remove_tree(partial)
    blobs = f"{partial}/blobs/sha256"
    os.makedirs(blobs, 0o700)
    try:
        _offer_cached(blobs)
        _copy(exact, partial, say)
        _keep_needed(partial, blobs)
        os.rename(partial, place)
    finally:
        if os.path.isdir(partial):
            rundir.remove_tree(partial)


def _copy(exact: str, folder: str, say: Callable[[str], None]) -> None:
    """skopeo holds every part to its digest, and the image to the host's signature policy."""
    if not (skopeo := tools.find("skopeo")):
        raise SandboxError(f"cannot pull {exact}: skopeo is not installed", "install skopeo")
    argv = [skopeo, "copy", "--retry-times=2", "--remove-signatures", exact, f"oci:.:{TAG}"]
    bars = bool(sys.stderr and sys.stderr.isatty())  # Elsewhere it prints a line for each layer.
    last = ""
    with subprocess.Popen(
        argv,
        stdin=subprocess.DEVNULL,
        stdout=sys.stderr if bars else subprocess.PIPE,
        stderr=subprocess.PIPE if bars else subprocess.STDOUT,
        cwd=folder,
        env={"PATH": ":".join(tools.SYSTEM_PATH), **_environment()},
    ) as child:
        try:
            for line in child.stdout or child.stderr or ():
                last = printable(os.fsdecode(line).strip()[:400])
                if last.startswith("Copying blob"):
                    say(last.lower())
        except BaseException:
            child.kill()
            raise
    if child.returncode:
        raise SandboxError(f"cannot pull {exact}: skopeo said: {last}", _FIX)


def _offer_cached(blobs: str) -> None:
    """skopeo downloads no layer that it finds in place. Links leave each layout whole by itself."""
    cache = store.directory(PULLED)
    for other in filter(str.isalnum, os.listdir(cache)):
        with suppress(OSError), os.scandir(f"{cache}/{other}/blobs/sha256") as entries:
            for entry in entries:
                with suppress(OSError):
                    os.link(entry.path, f"{blobs}/{entry.name}")


def _keep_needed(folder: str, blobs: str) -> None:
    (entry,) = json.loads(paths.read(f"{folder}/index.json"))["manifests"]
    manifest = json.loads(
        paths.read(f"{folder}/blobs/{entry['digest'].replace(':', '/')}", 8 << 20)
    )
    parts = (entry, manifest["config"], *(manifest.get("layers") or ()))
    for name in set(os.listdir(blobs)) - {part["digest"].partition(":")[2] for part in parts}:
        os.unlink(f"{blobs}/{name}")


def _environment() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if _SETTINGS.fullmatch(name)}

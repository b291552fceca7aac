"""`filesystem.image`: unpack an image once, with skopeo and umoci, for every run to share."""

import contextlib
import fcntl
import hashlib
import json
import os
from typing import Any, NamedTuple

from sandbox_runner.errors import SandboxError
from sandbox_runner.host import paths, ranges, rundir, store, tools, uses

_WORTH_SHARING = 4096
_LARGEST_INDEX = 1 << 20
_OCI_NAME = "org.opencontainers.image.ref.name"
_FIX = "give an OCI layout directory or a `docker save` archive, as PATH or PATH:TAG"


class Image(NamedTuple):
    root: str  # Never written to.
    env: dict[str, str]
    workdir: str


def split(reference: str) -> tuple[str, str]:
    """The path and the tag of PATH[:TAG]."""
    if os.path.lexists(reference):
        return reference, ""
    path, _, tag = reference.partition(":")
    return path, tag


def load(path: str, tag: str, used: contextlib.ExitStack, ids: ranges.Range | None = None) -> Image:
    """With `ids`, its files keep their owners, within that range. Without, all are the user's."""
    status = paths.status(path)
    if status is None:
        raise SandboxError(f"the image {path} does not exist", _FIX)
    if paths.is_directory(path):
        identity = paths.read(f"{path}/index.json")  # It names all else by digest.
        if not identity:
            raise SandboxError(f"{path} has no index.json; an unpacked image goes in rootfs", _FIX)
    else:
        identity = f"{status.st_dev} {status.st_ino} {status.st_size} {status.st_ctime_ns}".encode()
    if ids:
        identity += f"\0{tuple(ids)}".encode()
    cache = store.directory(store.IMAGES)
    place = os.path.join(cache, hashlib.sha256(identity + b"\0" + os.fsencode(tag)).hexdigest())
    used.enter_context(uses.using(place))  # Against `prune`.
    if not os.path.isdir(place):
        # Of many runs that start together, one unpacks.
        with rundir.locked(f"{place}.lock", fcntl.LOCK_EX, os.O_WRONLY | os.O_CREAT):
            if not os.path.isdir(place):
                _unpack(path, tag, place, ids)
    settings = _json(f"{place}/config.json").get("config") or {}
    env = dict(entry.split("=", 1) for entry in settings.get("Env") or () if "=" in entry)
    workdir = os.path.normpath(os.path.join("/", settings.get("WorkingDir") or ""))
    return Image(f"{place}/rootfs", env, workdir)


def identity(root: str) -> str:
    """The digest of an unpacked image's configuration, which is the same on every machine."""
    with open(f"{os.path.dirname(root)}/config.json", "rb") as file:
        return f"sha256:{hashlib.file_digest(file, 'sha256').hexdigest()}"


def find(wanted: str, owners: bool) -> str | None:
    """The root of an image that has been unpacked, by its `identity`."""
    for name in filter(str.isalnum, store.names(store.IMAGES)):
        place = f"{store.directory(store.IMAGES)}/{name}"
        with contextlib.suppress(OSError):
            has_owners, root = os.path.exists(f"{place}/owners"), f"{place}/rootfs"
            if has_owners == owners and identity(root) == wanted:
                return root
    return None


def _unpack(path: str, tag: str, place: str, ids: ranges.Range | None) -> None:
    partial = f"{place}.partial"
    if os.path.isdir(partial):
        rundir.remove_tree(partial)
    os.mkdir(partial, 0o700)
    try:
        # skopeo picks the tag and the platform. Short relative names spare it paths with a colon.
        os.symlink(path, f"{partial}/source")
        kind, names = _contents(path)
        tag = _pick(tag, names, path)
        source = f"{kind}:source:{tag}" if tag else f"{kind}:source"
        copy = ["skopeo", "--insecure-policy", "--tmpdir", partial, "copy", "--quiet"]
        copy += ["--dest-compress-format=gzip", "--dest-compress-level=1"]
        copy += [source, "oci:layout:image"]
        tools.run(copy, f"read the image {path}", cwd=partial, env={"HOME": partial})
        unpack = ["umoci", "raw", "unpack", "--image", "layout:image", "rootfs"]
        purpose = f"unpack the image {path}"
        if ids:  # In a user namespace, umoci makes no device.
            tools.run(["chown", "-hR", f"{ids.root_uid}:{ids.root_gid}", partial], purpose)
            ranges.run(unpack, purpose, cwd=partial)
            os.mknod(f"{partial}/owners")
        else:  # Rootless even for root: every file is then the user's, and none is a device.
            tools.run([*unpack, "--rootless"], purpose, cwd=partial)
        blobs = f"{partial}/layout/blobs"
        digest = _json(f"{partial}/layout/index.json")["manifests"][0]["digest"]
        digest = _json(f"{blobs}/{digest.replace(':', '/')}")["config"]["digest"]
        os.rename(f"{blobs}/{digest.replace(':', '/')}", f"{partial}/config.json")
        os.unlink(f"{partial}/source")
        rundir.remove_tree(f"{partial}/layout")
        _share(f"{partial}/rootfs")
        os.rename(partial, place)
    except SandboxError as error:
        raise SandboxError(error.cause, error.fix or _FIX) from None
    finally:
        if os.path.isdir(partial):
            rundir.remove_tree(partial)


def _share(root: str) -> None:
    """Images built on the same layers get the same inodes, and so share disk and page cache."""
    pool = store.directory(store.IMAGES, "files")
    for prefix, _, entries in paths.walk(root, lambda _: None):
        for path in [prefix + e.name for e in entries if e.is_file(follow_symlinks=False)]:
            with contextlib.suppress(OSError):  # Then this image keeps its own copy.
                status = os.lstat(path)
                if status.st_nlink > 1 or status.st_size < _WORTH_SHARING:
                    continue
                with open(paths.open_file(path), "rb") as file:
                    digest = hashlib.file_digest(file, "sha256")
                identity = f"{path[len(root) :]}/{status.st_mode}/{status.st_mtime}"
                if (status.st_uid, status.st_gid) != (os.geteuid(), os.getegid()):
                    identity += f"/{status.st_uid}/{status.st_gid}"
                digest.update(os.fsencode(identity))
                try:
                    os.link(path, shared := f"{pool}/{digest.hexdigest()}")
                except FileExistsError:
                    os.link(shared, spare := f"{root}.{digest.hexdigest()}")
                    os.rename(spare, path)


def _contents(path: str) -> tuple[str, dict[str, str]]:
    """skopeo's word for the format, and each image's name with the way to ask skopeo for it."""
    import tarfile  # noqa: PLC0415

    if paths.is_directory(path):
        return "oci", _names(paths.read(f"{path}/index.json"))
    try:
        with tarfile.open(path) as archive:
            members = {os.path.normpath(each.name): each for each in archive if each.isfile()}
            index = members.get("manifest.json") or members.get("index.json")
            file = archive.extractfile(index) if index else None
            names = _names(file.read(_LARGEST_INDEX)) if file else {}
    except (EOFError, OSError, tarfile.TarError):
        raise SandboxError(f"{path} is not a whole tar archive that this user can read") from None
    return "docker-archive" if "manifest.json" in members else "oci-archive", names


def _names(index: bytes) -> dict[str, str]:
    try:
        listed = json.loads(index)
        if isinstance(listed, list):  # docker's.
            tags = enumerate(image.get("RepoTags") or () for image in listed)
            return {str(name): f"@{number}" for number, names in tags for name in names}
        found = (image.get("annotations", {}).get(_OCI_NAME) for image in listed["manifests"])
        return {name: name for name in found if isinstance(name, str)}
    except (AttributeError, KeyError, RecursionError, TypeError, ValueError):
        return {}  # skopeo says what is wrong with it.


def _pick(tag: str, names: dict[str, str], path: str) -> str:
    """A saved image is named NAME:TAG, and skopeo would take a bare tag for a NAME."""
    matches = {name: way for name, way in names.items() if name.endswith(f":{tag}")}
    if tag in names or not matches:
        return tag
    if len(set(matches.values())) > 1:
        raise SandboxError(
            f"several images in {path} have the tag {tag}: {', '.join(sorted(matches)[:10])}",
            f"name one in full, as in {path}:{min(matches)}",
        )
    return matches.popitem()[1]


def _json(path: str) -> Any:
    with open(path, "rb") as file:
        return json.load(file)

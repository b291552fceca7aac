"""What the lock file of uv, pip, npm or Cargo lists, read once, for the seal."""

import base64
import hashlib
import json
import os
import re
import tomllib
from collections.abc import Iterable, Iterator
from typing import Any

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from sandbox_policy.canonical import parse_url
from sandbox_policy.errors import PolicyError
from sandbox_policy.load.source import MAX_SIZE, decode
from sandbox_policy.packages import Release, location, release_at

Entry = tuple[str, list[str]]  # A URL or a release, and hashes of which its file must have one.

_ALGORITHMS = ("sha512", "sha384", "sha256", "sha1")  # The strongest first.
_FORMATS = "name a uv.lock, pylock.toml, package-lock.json, Cargo.lock or requirements with hashes"
_COMPILE = "write the file with `uv pip compile --generate-hashes` or pip-compile"
_INCLUDES = re.compile(r"-r|--requirement").match
_HASH = re.compile(r"\s--hash[=\s]+(\S+)")


def read_lock(name: str, path: str) -> list[tuple[str, str, str]]:
    """The rows of `Network.locked` for the file that a rule calls `name`."""
    found: dict[str, set[str]] = {}
    try:
        for key, hashes in _entries(_text(path), path.lower()):
            found.setdefault(key, set()).update(_strongest(hashes))
    except PolicyError as error:
        line = f":{error.line}" if error.line else ""
        raise PolicyError(f"{path}{line}: {error.cause}", error.fix) from None
    except (AttributeError, KeyError, TypeError, ValueError, RecursionError) as error:
        detail = f"{error} is missing" if isinstance(error, KeyError) else str(error)[:200]
        cause = f"{path} cannot be read as a lock file: {detail}"
        raise PolicyError(cause, f"have its tool write it again, or {_FORMATS}") from None
    return [(name, key, " ".join(sorted(hashes))) for key, hashes in found.items()]


def _text(path: str) -> str:
    if not os.path.isfile(path):
        raise PolicyError("there is no such lock file", "give its path from the project's folder")
    try:
        with open(path, "rb") as file:
            data = file.read(MAX_SIZE + 1)
    except OSError as error:
        raise PolicyError(f"it cannot be read: {error.strerror}", "check its rights") from None
    if len(data) > MAX_SIZE:
        raise PolicyError(f"it is larger than {MAX_SIZE >> 20}MiB", _FORMATS)
    return "\n".join(re.split(r"\r\n?|\n", decode(data, path)))


def _entries(text: str, path: str) -> Iterator[Entry]:
    if not text.strip():
        raise PolicyError("it is empty", "check whatever should have written it")
    if path.endswith(".json"):
        return _npm(json.loads(text))
    if not path.endswith(".toml") and not re.search(r"(?m)^[ \t]*\[\[package\]\]", text):
        return _requirements(text)
    data = tomllib.loads(text)
    if "lock-version" in data:
        return _pylock(data)
    if "metadata" in data or "package" not in data:  # Poetry's, PDM's and Cargo's first.
        raise PolicyError("this kind of lock file is not known", _FORMATS)
    return _uv(data) if "requires-python" in data else _cargo(data)


def _known(version: object, versions: Iterable[object]) -> None:
    if version not in versions:
        cause = f"version {version} of this format is not known"
        raise PolicyError(cause, "have a current release of its tool write it again")


def _strongest(hashes: list[str]) -> list[str]:
    for algorithm in _ALGORITHMS:
        if chosen := [text.lower() for text in hashes if text.lower().startswith(f"{algorithm}:")]:
            digits = 2 * hashlib.new(algorithm).digest_size
            for text in chosen:
                if not re.fullmatch(rf"\w+:[0-9a-f]{{{digits}}}", text):
                    raise ValueError(f"{text!r} is not a {algorithm} hash")
            return chosen
    return []


def _at(url: str | None, hashes: list[str]) -> Iterator[Entry]:
    """Nothing for what is not downloaded as one file: a folder, a local file, a repository."""
    if url and url.lower().startswith(("https://", "http://")):
        yield location(url), hashes


def _uv(data: dict[str, Any]) -> Iterator[Entry]:
    _known(data["version"], [1])
    for package in data["package"]:
        for file in filter(None, [package.get("sdist"), *package.get("wheels", ())]):
            url = file.get("url") or package["source"].get("url")
            yield from _at(url, [file.get("hash", "")])


def _pylock(data: dict[str, Any]) -> Iterator[Entry]:
    _known(data["lock-version"].partition(".")[0], ["1"])
    for package in data["packages"]:
        files = [package.get("sdist"), package.get("archive"), *package.get("wheels", ())]
        for file in filter(None, files):
            yield from _at(file.get("url"), [":".join(pair) for pair in file["hashes"].items()])


def _cargo(data: dict[str, Any]) -> Iterator[Entry]:
    _known(data.get("version", 2), [2, 3, 4])
    for package in data["package"]:
        if package.get("source", "").startswith(("registry+", "sparse+")):
            release = Release("cargo", package["name"], package["version"])
            yield str(release), [f"sha256:{package['checksum']}"]


def _npm(data: dict[str, Any]) -> Iterator[Entry]:
    _known(data["lockfileVersion"], [2, 3])
    for place, package in data["packages"].items():
        if "node_modules/" not in place or package.get("link"):
            continue
        pairs = [word.partition("-") for word in package.get("integrity", "").split()]
        hashes = [f"{algorithm}:{base64.b64decode(text).hex()}" for algorithm, _, text in pairs]
        if "resolved" in package:
            for url, _ in _at(package["resolved"], hashes):
                # npm fetches a release from the registry in its settings, whatever is written here.
                release = release_at(parse_url(url).path)
                yield str(release) if release and release.kind == "npm" and hashes else url, hashes
        elif not package.get("inBundle"):
            name = package.get("name") or place.rpartition("node_modules/")[2]
            yield str(Release("npm", name, package["version"])), hashes


def _requirements(text: str) -> Iterator[Entry]:
    joined = ""
    for number, line in enumerate([*text.split("\n"), ""], 1):
        line = re.split(r"(?:^|\s)#", line, maxsplit=1)[0].strip()
        joined += " " + line.removesuffix("\\")
        if not line.endswith("\\"):
            try:
                yield from _requirement(joined.strip())
            except PolicyError as error:
                raise PolicyError(error.cause, error.fix, line=number) from None
            joined = ""


def _requirement(line: str) -> Iterator[Entry]:
    if _INCLUDES(line):
        raise PolicyError("it includes another file", "list both, as in lock=a.txt,b.txt")
    if not line or line.startswith(("-", ".", "/")):  # An option, or a local project.
        return
    try:
        wanted = Requirement(re.split(r"\s--", line, maxsplit=1)[0])
    except InvalidRequirement:
        raise PolicyError("this is not a requirement", _FORMATS) from None
    hashes = _HASH.findall(line)
    if wanted.url and not wanted.url.startswith("http"):
        return
    if not _strongest(hashes):
        raise PolicyError(f"{wanted.name} has no --hash", _COMPILE)
    pins = [s.version for s in wanted.specifier if s.operator in ("==", "===")]
    if wanted.url:
        yield from _at(wanted.url, hashes)
    elif pins and "*" not in pins[0]:
        yield str(Release("python", canonicalize_name(wanted.name), pins[0])), hashes
    else:
        raise PolicyError(f"{wanted.name} is not pinned with ==", _COMPILE)

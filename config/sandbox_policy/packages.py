"""Which package's file a URL is. Lock files, indexes and requests are all read into these names."""

import re
from typing import Literal, NamedTuple
from urllib.parse import quote, unquote

from packaging.utils import canonicalize_version, parse_sdist_filename, parse_wheel_filename

from sandbox_policy.canonical import Url, parse_url

_VERSION = r"(?P<version>[0-9]+\.[0-9]+\.[0-9][\w.+-]*)"
_TARBALL = re.compile(
    r"(?P<registry>.*?)/(?:(?P<scope>@[\w.~-]+)(?:/|%2[Ff]))?(?P<name>[\w.~-]+)"
    rf"/-/(?:(?P=scope)/)?(?P=name)-{_VERSION}\.tgz",
    re.ASCII,
).fullmatch
_CRATE = re.compile(rf"(?P<name>[\w-]+?)-{_VERSION}\.crate", re.ASCII).fullmatch
_CRATE_ROUTE = re.compile(rf"(?P<name>[\w-]+)/{_VERSION}/download", re.ASCII).fullmatch
_CUT_SHORT = re.compile(r"[;\\]|%(?:2[35]|3[BF]|5C)", re.IGNORECASE).search  # By some servers.
_LONGEST_NAME = 255  # Of a file.


class Release(NamedTuple):
    kind: Literal["python", "npm", "cargo"]
    name: str
    version: str

    def __str__(self) -> str:
        python = self.kind == "python"  # There, 1.0 is 1.0.0.
        version = canonicalize_version(self.version) if python else self.version
        return f"{self.kind} {self.name} {version}"


def release_at(path: str) -> Release | None:
    """The release that a canonical path is a download of, by where registries keep theirs."""
    parts = path.rsplit("/", 5)[1:]
    if _CUT_SHORT(path) or any(len(part) > _LONGEST_NAME for part in parts):
        return None
    if tarball := _TARBALL(re.sub("%2[Bb]", "+", "/" + "/".join(parts))):
        name = "/".join(filter(None, tarball.group("scope", "name")))
        return Release("npm", name, tarball["version"])
    file = unquote(parts[-1])
    if crate := _CRATE(file) or _CRATE_ROUTE("/".join(parts[-3:]).replace("%2B", "+")):
        return Release("cargo", crate["name"], crate["version"])
    if not re.fullmatch(r"[\w.+!-]+", file, re.ASCII):
        return None
    try:
        parse = parse_wheel_filename if file.endswith(".whl") else parse_sdist_filename
        project, version, *_ = parse(file)
    except ValueError:
        return None
    return Release("python", project, str(version))


def packument_path(path: str, release: Release) -> str:
    """Where the registry that has an npm release at `path` lists that package."""
    package = re.sub("%2[Ff](?=[^/]*$)", "/", path.rpartition("/-/")[0])
    return package.removesuffix(release.name) + release.name.replace("/", "%2f")


def file_path(path: str) -> str:
    """A Python file's metadata lies beside it (PEP 658), and passes if the file does."""
    file = path.removesuffix(".metadata")
    return file if file.endswith((".whl", ".tar.gz", ".zip")) else path


def location(url: str) -> str:
    """One spelling of a URL, without its user, query and fragment. Raises UrlError."""
    found = parse_url(re.sub(r"(?<=://)[^/?#]*@", "", url, count=1).replace(" ", "%20"))
    parts = [quote(unquote(part, "latin-1"), "+@!", "latin-1") for part in found.path.split("/")]
    return str(Url(found.scheme, found.host, found.port, "/".join(parts)))

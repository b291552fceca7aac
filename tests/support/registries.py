"""A Python index and an npm registry on loopback. Files lie outside the listings' paths."""

import base64
import gzip
import hashlib
import io
import json
import re
import tarfile
import zipfile
from datetime import UTC, datetime, timedelta
from urllib.parse import unquote

from support.origin import Origin


class Registries:
    """Serves the wheels and npm tarballs in `folder`. `env` points pip and npm at them."""

    def __init__(self, folder):
        self.index = Origin(folder / "origin", ["localhost"], tls=False, handler=self._answer)
        self.env = {
            "PIP_CONFIG_FILE": "/dev/null",
            "PIP_INDEX_URL": self.index.url("/python/simple"),
            "npm_config_registry": self.index.url("/npm/"),
        }
        self._paths, self._pages, self._packuments = {}, {}, {}
        for wheel in folder.glob("*.whl"):
            name = re.sub(r"[_.]", "-", wheel.name.partition("-")[0].lower())
            link = f'<a href="{self._publish(wheel, "wheels")}">{wheel.name}</a>'
            self._pages[name] = self._pages.get(name, "<!doctype html>") + link
        for tarball in folder.glob("*.tgz"):
            with tarfile.open(tarball) as archive:
                manifest = json.load(archive.extractfile("package/package.json"))
            manifest["dist"] = {"tarball": self._publish(tarball, "tarballs")}
            name, version = manifest["name"], manifest["version"]
            entry = self._packuments.setdefault(name, {"name": name, "versions": {}})
            entry["versions"][version] = manifest

    def _publish(self, file, kind):
        path = f"/{kind}/{hashlib.sha256(file.read_bytes()).hexdigest()}/{file.name}"
        self._paths[path] = file
        return self.index.url(path)

    def _answer(self, seen):
        if file := self._paths.get(unquote(seen.path)):
            return 200, {}, file.read_bytes()
        name = unquote(seen.path).removeprefix("/npm/")
        if name in self._packuments:
            body = json.dumps(self._packuments[name]).encode()
            return 200, {"content-type": "application/json"}, body
        page = self._pages.get(name.removeprefix("/python/simple/").strip("/"))
        return (200, {"content-type": "text/html"}, page.encode()) if page else (404, {}, b"{}")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.index.close()


def wheel(name, version):
    content, info = io.BytesIO(), f"{name}-{version}.dist-info"
    with zipfile.ZipFile(content, "w") as archive:
        archive.writestr(f"{name}.py", f"VERSION = '{version}'")
        archive.writestr(f"{info}/METADATA", _metadata(name, version))
        archive.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        archive.writestr(f"{info}/RECORD", "")
    return content.getvalue()


def _metadata(name, version):
    return f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n".encode()


def tarball(path, text):
    content = io.BytesIO()
    with tarfile.open(fileobj=content, mode="w:gz") as archive:
        entry = tarfile.TarInfo(path)
        entry.size = len(text)
        archive.addfile(entry, io.BytesIO(text.encode()))
    return content.getvalue()


class DatedRegistries:
    """Laid out as the public ones are: Python's files on another host, gzip, ETags, and no dates
    in HTML or in an abbreviated packument. `files` and `pages` are by path, for a test to change.
    """

    SIMPLE = "application/vnd.pypi.simple.v1+json"

    def __init__(self, folder):
        hosts = [f"{name}.example.com" for name in ("index", "files", "npm")]
        self.origin = Origin(folder, hosts, handler=self._answer)
        self.index, self.store, self.npm = (self.origin.url("", host) for host in hosts)
        self.files, self.pages = {}, {}

    def add_wheel(self, name, version, days, tag="py3"):
        """Returns its URL. With `days` None, it has no date."""
        file, content = f"{name}-{version}-{tag}-none-any.whl", wheel(name, version)
        digest = hashlib.sha256(content).hexdigest()
        path = f"/packages/{digest[:2]}/{file}"
        self.files |= {path: content, f"{path}.metadata": _metadata(name, version)}
        empty = {"meta": {"api-version": "1.1"}, "name": name, "versions": [], "files": []}
        page = self.pages.setdefault(f"/simple/{name.replace('_', '-')}/", empty)
        page["versions"] = sorted({*page["versions"], version})
        entry = {"filename": file, "url": self.store + path, "hashes": {"sha256": digest}}
        entry |= {"size": len(content), "core-metadata": True}
        page["files"].append(entry | ({} if days is None else {"upload-time": ago(days)}))
        return self.store + path

    def add_tarball(self, name, version, days, tag="latest"):
        manifest = {"name": name, "version": version}
        path = f"/{name}/-/{name.rpartition('/')[2]}-{version}.tgz"
        self.files[path] = tarball("package/package.json", json.dumps(manifest))
        digest = base64.b64encode(hashlib.sha512(self.files[path]).digest()).decode()
        empty = {"name": name, "dist-tags": {}, "versions": {}, "time": {}}
        page = self.pages.setdefault(f"/{name}", empty)
        dist = {"tarball": self.npm + path, "integrity": f"sha512-{digest}"}
        page["versions"][version], page["dist-tags"][tag] = manifest | {"dist": dist}, version
        page["time"] |= {} if days is None else {version: ago(days)}
        return self.npm + path

    def _answer(self, seen):
        path, accept = unquote(seen.path.partition("?")[0]), seen.headers.get("accept", "")
        if path in self.files:
            if seen.headers["range"] == "bytes=0-9":
                return 206, {}, self.files[path][:10]
            return 200, {"content-type": "application/octet-stream"}, self.files[path]
        if (page := self.pages.get(path)) is None:
            return 404, {}, b"{}"
        if seen.headers["if-none-match"] == '"one"':
            return 304, {}, b""
        if "install-v1" in accept:
            page = {key: value for key, value in page.items() if key != "time"}
        kind, body = self.SIMPLE if "files" in page else "application/json", json.dumps(page)
        if "files" in page and self.SIMPLE not in accept:
            links = (f'<a href="{file["url"]}">{file["filename"]}</a>' for file in page["files"])
            kind, body = "text/html", "<!DOCTYPE html>" + "".join(links)
        headers = {"content-type": kind, "etag": '"one"', "cache-control": "max-age=600"}
        if "gzip" in seen.headers.get("accept-encoding", ""):
            return 200, headers | {"content-encoding": "gzip"}, gzip.compress(body.encode(), 1)
        return 200, headers, body.encode()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.origin.close()


def ago(days):
    return (datetime.now(UTC) - timedelta(days=days)).strftime("%Y-%m-%dT%H:%M:%S.%fZ")

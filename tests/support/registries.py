"""A Python index and an npm registry on loopback. Files lie outside the listings' paths."""

import hashlib
import json
import re
import tarfile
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

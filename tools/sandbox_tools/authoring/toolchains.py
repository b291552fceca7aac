"""Where Go, Cargo, Maven, Gradle and apt download from, as each one's own settings say.

Each is asked offline. A settings file is shown to the sandbox only if it holds no secret.
"""

import json
import os
import re
import shlex
import tomllib
import zipfile
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from xml.etree import ElementTree as ET

from sandbox_tools.authoring.discover import Host, download, tilde
from sandbox_tools.authoring.document import Document, Noted, merge

_SECRET = re.compile(r"(?i)token|secret|passw|passphrase|httpHeaders|://[^/\s]*@")
_COMMENTS = re.compile(r"(?s)<!--.*?-->")


def go(host: Host) -> Document:
    names = ("GOPROXY", "GOSUMDB", "GONOSUMDB", "GONOPROXY")
    settings = json.loads(host.ask("go", "env", "-json", *names) or "{}")
    listed = [
        p for p in re.split("[,|]", settings.get("GOPROXY", "")) if p not in ("direct", "off")
    ]
    proxies = [url.geturl() for text in listed if text and (url := host.url(text, "Go proxy"))]
    found = _downloads(host, proxies, "go")
    if not proxies:
        return found
    settings["GOPROXY"] = ",".join(proxies)  # Without logins, or `direct`, which no rule allows.
    key, _, address = settings["GOSUMDB"].partition(" ")
    if key != "off":
        merge(found, _downloads(host, [address or f"https://{key.partition('+')[0]}"], "go"))
    env = [f"{name}={value}" for name, value in settings.items() if value and "@" not in value]
    return found | {"process": {"env": env}}


def cargo(host: Host) -> Document:
    home = Path(os.environ.get("CARGO_HOME") or Path.home() / ".cargo")
    indexes = []
    with suppress(AttributeError, ValueError):  # Cargo cannot read it either.
        settings = tomllib.loads(host.settings(home / "config.toml"))
        for table, key in (("source", "registry"), ("registries", "index")):
            indexes += [entry.get(key, "") for entry in settings.get(table, {}).values()]
    urls = [index.removeprefix("sparse+") for index in indexes if index.startswith("sparse+")]
    # An index that Cargo has used is cached under its host's name, and says where its files are.
    for cached in sorted(home.glob("registry/index/*/config.json")):
        name = cached.parent.name.rpartition("-")[0]
        if not any(
            re.match(rf"\w+://([^/]*@)?{re.escape(name)}[:/]", url) for url in indexes + urls
        ):
            urls.append(f"https://{name}")
        with suppress(LookupError, TypeError, ValueError):
            urls.append(re.sub(r"[^/]*\{.*", "", json.loads(host.settings(cached))["dl"]))
    found = _downloads(host, urls, "cargo", "run `cargo fetch` once and then init again, or ")
    merge(found, _shown(host, [home / "config.toml"]))
    if home != Path.home() / ".cargo" and "filesystem" in found:
        host.notes.append(f"copy {home}/config.toml to the project's .cargo: CARGO_HOME is not set")
    return found


def maven(host: Host) -> Document:
    files, urls = _maven(host)
    return _downloads(host, urls, "mvn") | _shown(host, files)


def gradle(host: Host) -> Document:
    """Its repositories are in the project's scripts, which a sandbox could have written."""
    host.notes.append(
        "gradle cannot say what it downloads: add `GET,HEAD HOST/PATH -> allow` to network.rules "
        "for each repository, and for the wrapper's distributionUrl"
    )
    return _downloads(host, _maven(host)[1], "mvn") if host.find("mvn") else {}


def apt(host: Host) -> Document:
    urls = host.ask("apt-get", "indextargets", "--no-release-info", "--format", "$(REPO_URI)")
    keys = ("Etc::sourcelist/f", "Etc::sourceparts/d", "State::lists/d", "State::status/f")
    answer = host.ask(
        "apt-config", "shell", *(word for key in keys for word in ("V", f"Dir::{key}"))
    )
    found = _downloads(host, urls.split(), "apt")
    if places := [Path(line.removeprefix("V=")) for line in shlex.split(answer)]:
        sources, parts, *state = places
        merge(found, _shown(host, [sources, *sorted(parts.glob("*"))]))
        merge(found, host.grant(state, "what apt knows of packages"))
    return found


def _maven(host: Host) -> tuple[list[Path], list[str]]:
    """Maven's settings files, and their repositories, with the built-in one if not mirrored."""
    files, texts = [Path.home() / ".m2/settings.xml"], []
    if home := re.search(r"Maven home: (.+)", host.ask("mvn", "--batch-mode", "--version")):
        files.append(Path(home[1], "conf/settings.xml").resolve())
        for jar in Path(home[1], "lib").glob("maven-model-builder*.jar"):
            with suppress(OSError, KeyError, zipfile.BadZipFile), zipfile.ZipFile(jar) as archive:
                texts.append(archive.read("org/apache/maven/model/pom-4.0.0.xml").decode())
    urls, mirrored = [], False
    for text in [*map(host.settings, files), *texts]:
        if text in texts and mirrored:
            break
        with suppress(ET.ParseError):
            root = ET.fromstring(text)
            for kind in ("mirror", "repository", "pluginRepository"):
                for entry in root.iterfind(f".//{{*}}{kind}"):
                    if entry.findtext("{*}blocked") != "true":
                        urls.append(entry.findtext("{*}url", "").strip())
                        covered = entry.findtext("{*}mirrorOf", "").split(",")
                        mirrored |= not {"*", "external:*", "central"}.isdisjoint(covered)
    return files, urls


def _downloads(host: Host, addresses: Iterable[str], tool: str, other_fix: str = "") -> Document:
    urls = [host.url(address, f"source of {tool}'s") for address in dict.fromkeys(addresses)]
    rules = [Noted(download(url), f"where {tool} downloads") for url in urls if url]
    if not rules:
        host.notes.append(
            f"{tool} did not say where it downloads: {other_fix}"
            "add `GET,HEAD HOST/ -> allow` to network.rules for each of its hosts"
        )
    return {"network": {"rules": rules}}


def _shown(host: Host, files: list[Path]) -> Document:
    plain = []
    for file in files:
        text = host.settings(file)
        # An old password may be in a comment of the user's. The machine's file has only examples.
        if _SECRET.search(text if file.is_relative_to(Path.home()) else _COMMENTS.sub("", text)):
            host.notes.append(f"{tilde(file)} may hold a secret, so it stays outside")
        elif text:
            plain.append(file)
    return host.grant(plain, "your settings; keep secrets out of it")

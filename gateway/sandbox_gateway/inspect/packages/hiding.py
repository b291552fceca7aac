"""An index without its young releases. It may run in another process.

A file with no date counts as young. JSON of any other shape lists no file, and is left as it is.
"""

import json
import re
from contextlib import suppress
from datetime import UTC, datetime
from html import escape
from math import inf
from typing import Any, NamedTuple
from urllib.parse import urljoin

from sandbox_gateway.http.messages import Refusal
from sandbox_policy.errors import UrlError
from sandbox_policy.packages import Release, location, release_at

SIMPLE = b"application/vnd.pypi.simple.v1+json"
_SEMVER = re.compile(r"(\d{1,18})\.(\d{1,18})\.(\d{1,18})(-[^+]*)?(?:\+.*)?").fullmatch

Dates = dict[str, float]  # By a Python file's location, or by an npm release.


class Shown(NamedTuple):
    body: bytes | None  # None if it is the same.
    hidden: list[str]
    dates: Dates


def hide(body: bytes, url: str, kind: bytes, html: bool, newest: float) -> Shown:
    """`kind` is its media type. With `html`, a Python index's page is written as PEP 503 has it."""
    hidden: list[str] = []
    dates: Dates = {}
    try:
        page = json.loads(body)
        keys = page.keys() if isinstance(page, dict) else {}.keys()
        if kind == SIMPLE and "files" in keys:
            hidden, dates = _project(page, url, newest)
        elif "versions" in keys and isinstance(page["versions"], dict):
            hidden, dates = _packument(page, newest)
        elif keys >= {"info", "urls"}:
            hidden = _json_api(page, newest)
        if html:
            return Shown(_as_html(page).encode(), hidden, dates)
        text = json.dumps(page, separators=(",", ":")).encode() if hidden else None
    except (AttributeError, KeyError, TypeError, ValueError, RecursionError):
        raise unreadable("it is not an index in a known form") from None
    return Shown(text, hidden, dates)


def unreadable(fault: str) -> Refusal:
    return Refusal(f"`age=` cannot date what this reply holds: {fault}", violation=False)


def _time(text: object) -> float:
    try:
        found = datetime.fromisoformat(text) if isinstance(text, str) else None
    except ValueError:
        return inf
    return found.replace(tzinfo=found.tzinfo or UTC).timestamp() if found else inf


def _project(page: dict[str, Any], url: str, newest: float) -> tuple[list[str], Dates]:
    """PEP 691 and 700. Each file has its own date, since one can join an old release."""
    dated = [(file, _time(file.get("upload-time"))) for file in page["files"]]
    if dated and all(time == inf for _, time in dated):
        raise unreadable("the index gives no upload-time (PEP 700)")
    dates: Dates = {}
    for file, time in dated:
        with suppress(UrlError):
            place = location(urljoin(url, file["url"]))
            dates[place] = max(time, dates.get(place, -inf))
    page["files"] = [file for file, time in dated if time <= newest]
    hidden = [file["filename"] for file, time in dated if time > newest]
    if hidden and "versions" in page:
        gone = _versions(hidden) - _versions([file["filename"] for file in page["files"]])
        page["versions"] = [version for version in page["versions"] if version not in gone]
    return hidden, dates


def _versions(files: list[str]) -> set[str]:
    return {release.version for file in files if (release := release_at(f"/{file}"))}


def _as_html(page: dict[str, Any]) -> str:
    names = [escape(project["name"]) for project in page.get("projects", ())]
    links = [f'<a href="{name}/">{name}</a>' for name in names]
    for file in page.get("files", ()):
        digest = file["hashes"].get("sha256")
        marks = {"href": file["url"].partition("#")[0] + (f"#sha256={digest}" if digest else "")}
        if file.get("requires-python"):
            marks["data-requires-python"] = file["requires-python"]
        if yanked := file.get("yanked"):
            marks["data-yanked"] = yanked if isinstance(yanked, str) else ""
        text = " ".join(f'{name}="{escape(value)}"' for name, value in marks.items())
        links.append(f"<a {text}>{escape(file['filename'])}</a>")
    return "<!DOCTYPE html>\n<html><body>\n" + "<br>\n".join(links) + "\n</body></html>\n"


def _json_api(page: dict[str, Any], newest: float) -> list[str]:
    hidden: dict[str, None] = {}

    def old(files: list[dict[str, Any]]) -> list[dict[str, Any]]:
        young = [f["filename"] for f in files if _time(f.get("upload_time_iso_8601")) > newest]
        hidden.update(dict.fromkeys(young))
        return [file for file in files if file["filename"] not in hidden]

    page["urls"] = old(page["urls"])
    if "releases" in page:
        releases = page["releases"].items()
        page["releases"] = {v: kept for v, files in releases if (kept := old(files)) or not files}
    return list(hidden)


def _packument(page: dict[str, Any], newest: float) -> tuple[list[str], Dates]:
    versions, times = page["versions"], page.get("time", {})
    dates = {version: _time(times.get(version)) for version in versions}
    if dates and min(dates.values()) == inf:
        raise unreadable("the registry gives no `time` for the versions")
    hidden = [version for version, time in dates.items() if time > newest]
    for version in hidden:
        del versions[version]
        times.pop(version, None)
    tags = page.get("dist-tags", {})
    page["dist-tags"] = {tag: version for tag, version in tags.items() if version in versions}
    if tags.get("latest") in hidden and (latest := _before(tags["latest"], versions)):
        page["dist-tags"]["latest"] = latest
    return hidden, {str(Release("npm", page.get("name", ""), v)): time for v, time in dates.items()}


def _before(latest: str, versions: dict[str, Any]) -> str | None:
    """The highest release below it: a higher one is not what the author calls the latest."""
    top = _SEMVER(latest)
    stable = [(_numbers(m), v) for v in versions if (m := _SEMVER(v)) and not m[4]]
    below = [pair for pair in stable if top and pair[0] < _numbers(top)]
    return max(below)[1] if below else None


def _numbers(version: re.Match[str]) -> tuple[int, ...]:
    return tuple(map(int, version.group(1, 2, 3)))

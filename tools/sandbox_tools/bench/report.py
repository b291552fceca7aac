"""A run's figures as tables, as ratios against the targets, and as JSON."""

import os
import platform
from pathlib import Path
from typing import Any, NamedTuple

from sandbox_gateway.proxy import pipeline
from sandbox_tools.bench.figures import Figures
from sandbox_tools.bench.harness import AT_ONCE, FROM_SNAPSHOT, NEW, ON_A_COPY, PEER
from sandbox_tools.bench.leaks import SOURCE, SPEED, WITH, WITHOUT
from sandbox_tools.bench.models import BURST, LONG_TURN, PACED, TURN
from sandbox_tools.bench.proxies import GATEWAY, LARGE
from sandbox_tools.bench.sandboxes import BUILT_IN, FROM_FILE, LIVE
from sandbox_tools.bench.workspaces import HIDING

VERSION = 1
_TITLES = {
    "rules": "One decision",
    "load": "A policy file",
    "proxy": "Intercepted HTTPS, one core",
    "http2": "HTTP/2 beside HTTP/1.1, one core",
    "model": "A call to a model, one core",
    "leaks": "A small request",
    "scan": "The finder of leaks",
    "start": "Running `true`",
    "new": "To a first result, on a shared gateway",
    "burst": f"The same, {AT_ONCE} at once",
    "clients": "From a local server",
    "fleet": "Memory, on one gateway",
    "workspace": "`true` in a workspace of 100,000 files",
}
_CPU, _WALL, _P50 = "CPU per request, µs", "wall time, ms", "p50, µs"
_H1, _H2 = f"{GATEWAY}, HTTP/1.1", f"{GATEWAY}, HTTP/2"
_TRIE = "ordinary, 1,000 rules"


class Target(NamedTuple):
    """`over`, divided by `under` if there is one, is to be at least, or at most, `bound`."""

    name: str
    part: str
    measure: str
    over: str
    under: str | None
    sign: str
    bound: float


_TARGETS = (
    Target(
        "Decision time, 100,000 rules to 10",
        "rules",
        _P50,
        "ordinary, 100,000 rules",
        "ordinary, 10 rules",
        "≤",
        1.5,
    ),
    Target(
        "Decision speed, trie to scan", "rules", _P50, "plain scan, 1,000 rules", _TRIE, "≥", 100
    ),
    Target(
        "Seconds to load 100,000 rules",
        "load",
        "load and compile, s",
        "100,000 rules",
        None,
        "≤",
        2,
    ),
    Target("Requests per core, to Squid", "proxy", _CPU, "Squid", GATEWAY, "≥", 2),
    Target("Requests per core, to mitmproxy", "proxy", _CPU, "mitmproxy", GATEWAY, "≥", 20),
    Target("CPU per request, to nginx", "proxy", _CPU, GATEWAY, "nginx", "≤", 1.25),
    Target("CPU per request, HTTP/2 to HTTP/1.1", "http2", _CPU, _H2, _H1, "≤", 1.5),
    Target("CPU per MiB, HTTP/2 to HTTP/1.1", "http2", "CPU per MiB, µs", _H2, _H1, "≤", 1.3),
    Target(
        "New connections per core, to Squid",
        "proxy",
        "CPU per connection, µs",
        "Squid",
        GATEWAY,
        "≥",
        4,
    ),
    Target("Bulk per core, to Squid", "proxy", "CPU per MiB, µs", "Squid", GATEWAY, "≥", 2),
    Target("Requests per core, 100,000 rules to 10", "proxy", _CPU, GATEWAY, LARGE, "≥", 0.95),
    Target("CPU per request, with `leaks` to without", "leaks", _CPU, WITH, WITHOUT, "≤", 1.25),
    Target("MiB/s that `leaks` reads", "scan", SPEED, SOURCE, None, "≥", 300),
    Target("A model call of 400 KB, to nginx", "model", TURN, GATEWAY, "nginx", "≤", 3),
    Target("A model call of 4 MB, to nginx", "model", LONG_TURN, GATEWAY, "nginx", "≤", 3),
    Target("Its events one by one, to nginx", "model", PACED, GATEWAY, "nginx", "≤", 1.5),
    Target("Its events at once, to nginx", "model", BURST, GATEWAY, "nginx", "≤", 1.5),
    Target("Start-up time, to srt", "start", _WALL, BUILT_IN, "srt true", "≤", 1),
    Target(
        "Start-up time with a policy file, to srt", "start", _WALL, FROM_FILE, "srt true", "≤", 0.33
    ),
    Target("A new sandbox to a first result, to bwrap", "new", _WALL, NEW, PEER, "≤", 5),
    Target("From a snapshot, to from none", "new", _WALL, FROM_SNAPSHOT, ON_A_COPY, "≤", 1.25),
    Target("A command in a live sandbox, to bwrap", "start", _WALL, LIVE, "bwrap true", "≤", 2),
    Target(
        "MiB for each of 200 sandboxes",
        "fleet",
        "processes, MiB each",
        "200 live sandboxes",
        None,
        "≤",
        20,
    ),
    Target(
        "ms to run in a workspace of 100,000 files", "workspace", _WALL, HIDING, None, "≤", 1000
    ),
)


def targets(figures: Figures) -> list[dict[str, Any]]:
    """Those that this run measured."""
    found = []
    for name, part, measure, over, under, sign, bound in _TARGETS:
        value = (
            figures.ratio(part, over, under, measure)
            if under
            else figures.median(part, over, measure)
        )
        if value:
            met = value >= bound if sign == "≥" else value <= bound
            found.append({"name": name, "value": value, "target": f"{sign} {bound}", "met": met})
    return found


def as_json(figures: Figures) -> dict[str, Any]:
    return {
        "v": VERSION,
        "machine": _machine(),
        "figures": figures.summary(),
        "targets": targets(figures),
        "skipped": figures.skipped,
    }


def as_text(figures: Figures) -> str:
    blocks = [f"{_machine()}. Medians, with the least and the most in brackets."]
    for part, contestants in figures.summary().items():
        measures = list(next(iter(contestants.values())))
        rows = [[_TITLES[part], *measures]]
        rows += [[name, *(_cell(it[m]) for m in measures)] for name, it in contestants.items()]
        turned = [list(column) for column in zip(*rows, strict=True)]
        blocks.append(_table(turned if len(measures) > len(contestants) > 1 else rows))
    rows = [
        [it["name"], number(it["value"]), it["target"], "met" if it["met"] else "missed"]
        for it in targets(figures)
    ]
    if rows:
        blocks.append(_table([["Ratio or figure", "Measured", "Target", ""], *rows]))
    blocks += [f"Skipped {name}: {why}" for name, why in figures.skipped.items()]
    return "\n\n".join(blocks)


def number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def _cell(figure: dict[str, float]) -> str:
    spread = f" ({number(figure['min'])}–{number(figure['max'])})"
    return number(figure["median"]) + (spread if figure["min"] != figure["max"] else "")


def _table(rows: list[list[str]]) -> str:
    """Markdown, padded so that it also reads well in a terminal."""
    widths = [max(3, *map(len, column)) for column in zip(*rows, strict=True)]
    rows = [rows[0], ["-" * width for width in widths], *rows[1:]]
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows)


def _machine() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    models = [line.partition(": ")[2] for line in lines if line.startswith("model name")]
    return (
        f"{len(os.sched_getaffinity(0))} cores of {models[0] if models else platform.machine()}, "
        f"Linux {platform.release().partition('-')[0]}, Python {platform.python_version()}, "
        f"{'interpreted' if pipeline.__file__.endswith('.py') else 'compiled'} data path"
    )

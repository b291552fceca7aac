"""Measure rules, the proxy, model calls, start-up, clients and workspaces, beside installed peers.

The peers are nginx (also the origin), Squid, mitmproxy, bubblewrap and srt. All traffic stays on
loopback. A whole run takes about five minutes, and wants an idle machine.

examples:
  sandbox-gateway bench --json bench.json --plot bench.png
  sandbox-gateway bench --only rules --policy policy.yaml
"""

import argparse
import json
import sys
from importlib.util import find_spec
from pathlib import Path

from sandbox_policy.extras import how_to_install

_PARTS = ("rules", "proxy", "model", "leaks", "sandbox", "harness", "clients", "workspace")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--policy", metavar="F", help="also measure this policy's rules; no host of it is dialled")
    add("--only", action="append", choices=_PARTS, help="run this part alone; may be repeated")
    add("--rounds", type=int, default=5, metavar="N", help="samples of each figure (default 5)")
    add("--seconds", type=float, default=2, metavar="S", help="kept-alive load a round (default 2)")
    add("--sandboxes", type=int, default=200, metavar="N", help="held open at once (default 200)")
    add("--json", metavar="F", help="write the figures here too")
    add("--plot", metavar="F", help="draw them in this .png or .svg; needs the `bench` extra")


def run(args: argparse.Namespace) -> int:
    from sandbox_policy import load_policy  # noqa: PLC0415
    from sandbox_tools.bench import (  # noqa: PLC0415
        clients,
        harness,
        models,
        proxies,
        report,
        rules,
        sandboxes,
        workspaces,
    )
    from sandbox_tools.bench.figures import BenchError, Figures  # noqa: PLC0415
    from sandbox_tools.bench.leaks import measure_leaks  # noqa: PLC0415

    if not (args.rounds > 0 and 0 < args.seconds <= 600 and args.sandboxes >= 0):
        raise BenchError("give at least 1 round, up to 600 seconds, and 0 or more sandboxes")
    if args.plot and not args.plot.endswith((".png", ".svg")):
        raise BenchError("the name for --plot must end in .png or .svg")
    if args.plot and not find_spec("matplotlib"):
        raise BenchError(f"--plot needs matplotlib; {how_to_install('bench')}")
    own, figures = load_policy(args.policy) if args.policy else None, Figures()
    parts = {
        "rules": lambda: rules.measure_rules(figures, args.rounds, own),
        "proxy": lambda: proxies.measure_proxies(figures, args.rounds, args.seconds, own),
        "model": lambda: models.measure_models(figures, args.rounds),
        "leaks": lambda: measure_leaks(figures, args.rounds, args.seconds),
        "sandbox": lambda: sandboxes.measure_sandboxes(figures, args.rounds, args.sandboxes),
        "harness": lambda: harness.measure_harness(figures, args.rounds),
        "clients": lambda: clients.measure_clients(figures, args.rounds),
        "workspace": lambda: workspaces.measure_workspaces(figures, args.rounds),
    }
    try:
        for name in dict.fromkeys(args.only or _PARTS):
            print(f"measuring: {name}", file=sys.stderr)
            parts[name]()
    finally:  # One part's failure does not lose the others' figures.
        print(report.as_text(figures))
    if args.json:
        Path(args.json).write_text(json.dumps(report.as_json(figures), indent=1) + "\n")
    if args.plot:
        from sandbox_tools.bench.plot import save_plot  # noqa: PLC0415

        save_plot(figures, args.plot)
    return 0

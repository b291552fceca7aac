"""The command line of `sandbox-run`."""

import argparse
import os
from typing import NoReturn

from sandbox_runner.cli.flags import Parser
from sandbox_runner.plan.exits import FAILED

_OF_A_RUN = ("policy", "ceiling", "gateway", "audit_log", "audit_key", "result_json")
_EXAMPLES = """\
examples:
  sandbox-run make test                            this directory writable, no network
  sandbox-run --policy policy.yaml -- claude       an agent, under your policy
  sandbox-run --workspace fix -- claude            in its own checkout; commits go to sandbox/fix
  sandbox-run --review -- npm run lint:fix         read the changes, then apply or drop them
  sandbox-run --policy policy.yaml --verify        try nine escapes, and print the results

exit status: the command's own (128+N if signal N ended it), or
  123 quarantined        124 past the time limit   125 the sandbox failed
  126 cannot be run      127 not found
"""


class _Parser(Parser):
    def error(self, message: str) -> NoReturn:
        # Not 2, which would read as the command's own status.
        self.exit(FAILED, f"sandbox-run: {message}\n  fix: see `sandbox-run --help`\n")


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="sandbox-run",
        usage="%(prog)s [options] [--] COMMAND [ARG...]",
        description="Run a command in a sealed sandbox whose only way out is the gateway.",
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    for flag, value, text in (
        ("--policy", "F", "the policy (default: the saved one, or else the built-in one)"),
        ("--ceiling", "F", "hold the policy under F, as well as under the machine's ceiling"),
        ("--gateway", "ADDR", "a running `sandbox-gateway serve` (default: an embedded one)"),
        ("--audit-log", "F", "append every decision to F (default: keep a log only on a refusal)"),
        ("--audit-key", "F", "sign the log's closing record with this Ed25519 key"),
        ("--result-json", "F", "write how the run ended to F"),
        ("--workspace", "NAME", "work in a private checkout; commits come back as sandbox/NAME"),
        ("--patch-out", "F", "work on a copy of the workspace, and write the changes to F"),
    ):
        parser.add_argument(flag, metavar=value, help=text)
    parser.add_argument(
        "--review", action="store_true", help="work on a copy, then apply or drop the changes"
    )
    parser.add_argument(
        "--keep-ignored", action="store_true", help="put what git ignores in a patch or review"
    )
    instead = parser.add_argument_group("in place of a command").add_mutually_exclusive_group()
    instead.add_argument("--verify", action="store_true", help="run only the escape checklist")
    instead.add_argument("--doctor", action="store_true", help="say what this host can enforce")
    instead.add_argument("--check-evidence", metavar="D", help="check a quarantine's evidence")
    parser.add_argument("--json", action="store_true", help="print --verify or --doctor as JSON")
    parser.add_argument("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    return parser


def parse(argv: list[str] | None = None) -> argparse.Namespace:
    parser = build_parser()
    if "_ARGCOMPLETE" in os.environ:
        import argcomplete  # noqa: PLC0415

        argcomplete.autocomplete(parser)
    args = parser.parse_args(argv)
    if args.command[:1] == ["--"]:
        del args.command[0]
    for name in (*_OF_A_RUN, "patch_out", "check_evidence"):
        if getattr(args, name) == "":  # An unset shell variable must not select the default.
            parser.error(f"{_flag(name)} is empty")
    if args.verify or args.doctor or args.check_evidence:
        if args.command or args.review or args.patch_out or args.workspace is not None:
            parser.error("--verify, --doctor and --check-evidence run no command")
    elif not args.command:
        parser.error("name a command to run")
    if args.keep_ignored and not (args.review or args.patch_out):
        parser.error("--keep-ignored goes with --review or --patch-out")
    if args.json and not (args.verify or args.doctor):
        parser.error("--json goes with --verify or --doctor; for a run, use --result-json F")
    for name in _OF_A_RUN:
        if getattr(args, name) and (args.doctor or args.check_evidence):
            parser.error(f"{_flag(name)} does nothing with --doctor or --check-evidence")
    files: dict[str, str] = {}
    for name in ("policy", "ceiling", "audit_log", "audit_key", "result_json", "patch_out"):
        path = getattr(args, name)
        if path and (os.path.isfile(path) or not os.path.exists(path)) and path[:5] != "/dev/":
            if (other := files.setdefault(os.path.realpath(path), name)) != name:
                parser.error(f"{_flag(name)} would write over the file of {_flag(other)}")
    return args


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"

"""Decide, intercept and audit what sandboxed agents send.

examples:
  sandbox-gateway init
  sandbox-gateway policy explain policy.yaml GET https://api.example.com/v1/models
  sandbox-gateway serve --policy policy.yaml --audit-log audit.jsonl
"""

import argparse
import io
import os
import signal
import sys
from collections.abc import Sequence
from functools import partial
from importlib import import_module

from sandbox_policy.errors import PolicyError, printable
from sandbox_runner.cli.flags import Parser
from sandbox_runner.cli.interrupt import die_of_interrupt
from sandbox_runner.errors import SandboxError
from sandbox_tools.combinations import refuse_ignored

_GROUPS = {
    "policy": "check, explain, compare and write policies",
    "audit": "read audit logs",
    "workspaces": "see, apply or drop the copies that runs left unapplied",
}
# The summaries stand here so that listing the commands imports none of them.
_COMMANDS = {
    "init": "write a first policy for this project",
    "serve": "run a gateway for many sandboxes and for any proxy client",
    "approvals": "answer the requests that `-> ask` rules hold",
    "widen": "review what the last run was refused, and start it again with that allowed",
    "ps": "list live sandboxes",
    "exec": "run a command in a live sandbox",
    "stop": "end a live sandbox",
    "prune": "delete old logs, evidence, homes and images",
    "policy check": "validate a policy and warn of risks",
    "policy explain": "show the decision on one request or path",
    "policy test": "check a file of expected decisions",
    "policy suggest": "turn an audit log into rules",
    "policy diff": "show what a new policy allows that the old one did not",
    "policy import": "convert sandbox-runtime settings or an OpenShell policy",
    "policy schema": "print the JSON Schema for editors",
    "audit show": "list and filter events",
    "audit report": "write one HTML page about a log",
    "audit export": "export events as OCSF, or send them over OTLP",
    "audit verify": "check a log's hash chains",
    "workspaces list": "list the copies that are kept",
    "workspaces diff": "show what one would change",
    "workspaces apply": "carry its changes over to your files",
    "workspaces drop": "delete it, with its changes",
    "kube": "write the Kubernetes manifests for a sealed run",
    "bench": "measure rules, the proxy and start-up beside their peers",
    "completion": "print a shell completion script",
}


def build_parser(words: Sequence[str] | None = None) -> argparse.ArgumentParser:
    """The parser, with the arguments of the command that `words` start with, or of every one."""
    layout = argparse.RawDescriptionHelpFormatter
    parser = Parser("sandbox-gateway", description=__doc__, formatter_class=layout)
    parser.add_argument("--version", action="store_true", help="print the version and exit")
    levels = {"": parser.add_subparsers(metavar="COMMAND")}
    for command, summary in _COMMANDS.items():
        group, _, name = command.rpartition(" ")
        if group not in levels:
            parent = levels[""].add_parser(group, help=_GROUPS[group])
            levels[group] = parent.add_subparsers(metavar="COMMAND", required=True)
        child = levels[group].add_parser(name, help=summary, formatter_class=layout)
        parts = command.split()
        if words is None or list(words[: len(parts)]) == parts:
            module = import_module(f"sandbox_tools.commands.{'_'.join(parts)}")
            child.description = module.__doc__
            module.add_arguments(child)
            child.set_defaults(run_command=module.run)
            child.set_defaults(refuse_ignored=partial(refuse_ignored, command, child))
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A locale may lack a log's characters.
    words = sys.argv[1:] if argv is None else argv
    if "_ARGCOMPLETE" in os.environ:
        import argcomplete  # noqa: PLC0415

        argcomplete.autocomplete(build_parser(os.environ.get("COMP_LINE", "").split()[1:]))
    parser = build_parser(words)
    args = parser.parse_args(words)
    if args.version and len(words) > 1:
        parser.error("--version takes no command")
    if args.version:
        from importlib.metadata import version  # noqa: PLC0415

        print(f"sandbox-gateway {version('sandbox-gateway')}")
        return 0
    if "run_command" not in args:
        parser.print_help(sys.stderr)
        return 2
    args.refuse_ignored(args)
    try:
        status: int = args.run_command(args)
        sys.stdout.flush()
        return status
    except KeyboardInterrupt:
        return die_of_interrupt()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # Or the flush at exit fails aloud.
        return 128 + signal.SIGPIPE
    except PolicyError as error:
        print(error, file=sys.stderr)
    except SandboxError as error:
        print(f"sandbox-gateway: {error}", file=sys.stderr)
    except OSError as error:
        cause = ": ".join(str(part) for part in (error.filename, error.strerror or error) if part)
        print(f"sandbox-gateway: {printable(cause)}", file=sys.stderr)
    return 2

"""Arguments that mean nothing beside certain others. They are refused, never passed over."""

from argparse import ArgumentParser, Namespace
from collections.abc import Iterator


def refuse_ignored(command: str, parser: ArgumentParser, args: Namespace) -> None:
    for names, when in _idle(command, args):
        for name in names:
            if getattr(args, name) != parser.get_default(name):
                parser.error(f"{'an ID' if name == 'id' else f'--{name}'} does nothing {when}")


def _idle(command: str, args: Namespace) -> Iterator[tuple[list[str], str]]:
    if getattr(args, "output", None) == "-":
        yield ["force"], "when the output is stdout; name a file with -o"
    if command == "init" and args.list:
        yield ["preset", "repo", "output", "force"], "with --list"
    if command == "approvals":
        listing = args.action in (None, "list")
        yield ["id" if listing else "sandbox"], f"with `{args.action}`"
        if args.action in ("approve", "deny"):
            yield ["json"], f"with `{args.action}`"
    if command == "bench" and args.only:
        needs = {"seconds": {"proxy", "leaks"}, "sandboxes": {"sandbox"}}
        needs["policy"] = {"rules", "proxy"}
        idle = [name for name, parts in needs.items() if parts.isdisjoint(args.only)]
        yield idle, f"with --only {' and '.join(args.only)}"

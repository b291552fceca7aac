"""A parser that ignores no flag. argparse keeps the last of two values, and says nothing."""

import argparse
from typing import Any

_TWO_POLICIES = (
    "; add one to the other with `extends`, or hold one under the other with "
    "`sandbox-run --ceiling`"
)


class Parser(argparse.ArgumentParser):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.register("action", None, _Once)


class _Once(argparse.Action):
    _filled: argparse.Namespace | None = None

    def __call__(
        self, _: argparse.ArgumentParser, args: argparse.Namespace, value: Any, flag: Any = None
    ) -> None:
        if self._filled is args and getattr(args, self.dest) != value:
            advice = _TWO_POLICIES if self.dest == "policy" else ""
            raise argparse.ArgumentError(self, f"given twice, and only one can count{advice}")
        self._filled = args
        setattr(args, self.dest, value)

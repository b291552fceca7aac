"""What a run refused, grouped by the line that would allow it.

`sandbox-run` imports this while a command runs, so it stays light and its memory is bounded.
"""

import shlex
from collections import Counter
from collections.abc import Mapping
from typing import Any

from sandbox_policy.errors import printable

_KEPT = 500  # Groups remembered; the rest are only counted.
_SHOWN = 10
_WIDTH = 200


def is_refusal(event: Mapping[str, Any]) -> bool:
    """Whether the policy stopped the command: not a probe, a quiet drop or an upstream failure."""
    return event.get("decision") == "deny" and bool(event.get("violation"))


def subject(event: Mapping[str, Any]) -> str:
    """What an event is about, in a few words. The text is the sandbox's: escape it to show it."""
    if event.get("url"):
        return f"{event.get('method', '')} {event['url']}".strip()
    for field in ("syscall", "program", "path", "host", "name"):
        if event.get(field):
            return f"{event.get('kind', field)} {event[field]}"
    return str(event.get("kind", ""))


def remedy(event: Mapping[str, Any]) -> str:
    """The policy line that would allow a refused action, or "" if no line would."""
    return str(event.get("hint") or "")


class Summary:
    """Counts refusals as they arrive."""

    def __init__(self) -> None:
        self._groups: Counter[tuple[str, str, str]] = Counter()
        self._total = 0

    def add(self, event: Mapping[str, Any]) -> None:
        if not is_refusal(event):
            return
        self._total += 1
        what = subject(event).partition("?")[0]
        group = (what[:_WIDTH], str(event.get("reason", ""))[:_WIDTH], remedy(event))
        if group in self._groups or len(self._groups) < _KEPT:
            self._groups[group] += 1

    def lines(self, audit_log: object = None) -> list[str]:
        """The lines to print, safe for a terminal; none if nothing was refused."""
        if not self._total:
            return []
        lines = [f"sandbox-run: refused {self._total} action{'s' * (self._total != 1)}"]
        shown = self._groups.most_common(_SHOWN)
        for (what, reason, hint), count in shown:
            lines.append(f"  {count:>4}x {what}: {reason}")
            if hint and len(hint) <= _WIDTH:
                lines.append(f"        to allow: {hint}")
        if rest := self._total - sum(count for _, count in shown):
            lines.append(f"  and {rest} more")
        if audit_log:
            log = shlex.quote(str(audit_log))
            lines.append(f"  for rules to review, run: sandbox-gateway policy suggest {log}")
        else:
            lines.append(
                "  run with --audit-log F, and `sandbox-gateway policy suggest F` drafts rules"
            )
        return [printable(line) for line in lines]

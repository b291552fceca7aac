"""What a run refused, grouped by the line that would allow it.

`sandbox-run` imports this while a command runs, so it stays light and its memory is bounded.
"""

import contextlib
import shlex
from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import Any

from sandbox_policy.errors import PolicyError, printable
from sandbox_policy.rules import parse_rule
from sandbox_policy.trie import Trie
from sandbox_runner.cli.refused.folding import generalise
from sandbox_runner.plan.heal import is_refusal

_KEPT = 500  # Groups remembered; the rest are only counted.
_SHOWN = 10
_WIDTH = 200

_Group = tuple[str, str, str]  # What, why, and the line that would allow it.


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
        self._groups: Counter[_Group] = Counter()
        self._total = 0
        self.has_remedy = False  # Whether some policy line would have allowed one of them.
        self._has_leak = False

    def add(self, event: Mapping[str, Any]) -> None:
        if not is_refusal(event):
            return
        self._total += 1
        self.has_remedy |= bool(remedy(event))
        self._has_leak |= "leaks" in event
        what = subject(event).partition("?")[0]
        hint = remedy(event) if len(remedy(event)) <= 2 * _WIDTH else ""  # Cut, it would mislead.
        group = (what[:_WIDTH], str(event.get("reason", ""))[:_WIDTH], hint)
        if group in self._groups or len(self._groups) < _KEPT:
            self._groups[group] += 1

    def lines(self, audit_log: object = None, policy: object = None) -> list[str]:
        """The lines to print, safe for a terminal; none if nothing was refused."""
        if not self._total:
            return []
        lines = [f"sandbox-run: refused {self._total} action{'s' * (self._total != 1)}"]
        shown = _fold(self._groups).most_common(_SHOWN)
        for (what, reason, hint), count in shown:
            lines.append(f"  {count:>4}x {what}: {reason}")
            if hint:
                lines.append(f"        to allow: {hint}")
        if rest := self._total - sum(count for _, count in shown):
            lines.append(f"  and {rest} more")
        if audit_log and (self._has_leak or not self.has_remedy):
            log = shlex.quote(str(audit_log))
            lines.append(f"  for details, run: sandbox-gateway audit show --refused {log}")
        if audit_log and self.has_remedy:
            log = shlex.join([str(audit_log), *(["--policy", str(policy)] if policy else [])])
            lines.append(f"  for rules to review, run: sandbox-gateway policy suggest {log}")
        elif self.has_remedy:
            lines.append(
                "  run with --audit-log F, and `sandbox-gateway policy suggest F` drafts rules"
            )
        return [printable(line) for line in lines]


def _fold(groups: Counter[_Group]) -> Counter[_Group]:
    """Join the refusals that one rule would allow."""
    exact = {}
    for group in groups:
        with contextlib.suppress(PolicyError):
            if (rule := parse_rule(group[2])).segments and rule.methods != {"ANY"}:
                exact[group] = rule._replace(exact=True)
    trie = Trie(generalise(exact.values()))
    members: defaultdict[object, list[_Group]] = defaultdict(list)
    for group in groups:
        wider = None
        if one := exact.get(group):
            path = "/" + "/".join(one.segments)
            wider = trie.decide(min(one.methods), one.scheme, one.host, one.port, path).rule
        members[wider or group].append(group)
    folded: Counter[_Group] = Counter()
    for key, (first, *others) in members.items():
        shown = (f"{first[0]} and {len(others)} like it", first[1], str(key)) if others else first
        folded[shown] += sum(groups[group] for group in (first, *others))
    return folded

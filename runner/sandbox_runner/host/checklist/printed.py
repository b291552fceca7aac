"""The probes' results as `--verify` prints them."""

import json
from collections.abc import Sequence

from sandbox_policy.errors import printable
from sandbox_runner.host.checklist.report import PROBES, Result

VERSION = 1


def as_text(results: Sequence[Result]) -> str:
    width = max(len(attempt) for attempt, _ in PROBES.values())
    lines = [
        f"{r.result if r.passed else r.result.upper():<14}  {PROBES[r.probe][0]:<{width}}  "
        + printable(r.detail)
        for r in results
    ]
    failed = sum(not result.passed for result in results)
    blocked = sum(result.result == "blocked" for result in results)
    verdict = f"FAILED: {failed} of {len(results)} probes" if failed else "passed"
    skipped = len(results) - failed - blocked
    return "\n".join((*lines, f"{verdict} ({blocked} blocked, {skipped} not applicable)"))


def as_json(results: Sequence[Result], digest: str) -> str:
    probes = [{**result._asdict(), "attempt": PROBES[result.probe][0]} for result in results]
    passed = all(result.passed for result in results)
    return json.dumps(
        {"v": VERSION, "policy": digest, "passed": passed, "probes": probes}, indent=2
    )

"""Find edited, dropped and reordered lines in an audit log."""

import os
from collections.abc import Collection
from hashlib import sha256
from typing import NamedTuple

from sandbox_gateway.link.audit.reader import MOST_NAMED, is_unfinished, parse_event, read_lines
from sandbox_policy.errors import PolicyError

_HASH_FIELD = b',"hash":"'
_MOST_FAULTS = 1000


class Fault(NamedTuple):
    line: int | None
    cause: str


class Verdict(NamedTuple):
    events: int
    closing: list[str]  # The closing hashes that no other chain vouches for: the printed ones.
    unclosed: int
    faults: list[Fault]
    breaks: list[int]  # The last lines of chains that broke off, for which another vouches.


class _Chain(NamedTuple):
    hash: str = ""
    seq: int = -1
    line: int = 0
    closed: bool = False


def verify(
    path: str | os.PathLike[str],
    *,
    expect: Collection[str] = (),
    live: bool = False,
    excerpt: bool = False,
) -> Verdict:
    """Check a log against itself, and against the closing hashes in `expect`.

    `live` accepts chains that have not closed yet. `excerpt` accepts whole chains that were
    copied out of a longer log, so that their lines no longer stand where they were written.
    """
    chains: dict[str, _Chain] = {}
    vouched: dict[str, int] = {}
    faults: list[Fault] = []
    offset = events = 0
    for number, line in read_lines(path):
        start, offset = offset, offset + len(line)
        if len(faults) >= (_MOST_FAULTS if events else MOST_NAMED):
            faults.insert(0, Fault(number, "there are too many faults to check from here on"))
            return Verdict(events, [], 0, faults, [])
        if live and is_unfinished(line):
            break
        try:
            event = parse_event(line)
        except PolicyError as error:
            faults.append(Fault(number, error.cause))
            continue
        writer, seq, at, stated = map(event.get, ("writer", "seq", "at", "hash"))
        if not (
            isinstance(writer, str)
            and isinstance(stated, str)
            and isinstance(seq, int)
            and isinstance(at, int)
        ):
            faults.append(Fault(number, "this event belongs to no hash chain"))
            continue
        events += 1
        chain = chains.get(writer, _Chain())
        cause = _break_in(chain, line, seq, stated)
        # After any other fault every later offset is off, which would say nothing new.
        if not (cause or faults or excerpt) and start < at:
            cause = "this line was written further on: lines before it were dropped or moved"
        if cause:
            faults.append(Fault(number, cause))
        closed = event.get("kind") == "close"
        chains[writer] = _Chain(stated, seq, number, closed)
        if closed and isinstance(event.get("chains"), list):
            vouched.update(dict.fromkeys(map(str, event["chains"]), number))

    closing = dict.fromkeys(chain.hash for chain in chains.values() if chain.closed)
    broken = {c.hash: c.line for c in chains.values() if not c.closed and c.hash in vouched}
    unclosed = [c for c in chains.values() if not c.closed and c.hash not in broken]
    if not live:
        cause = (
            "this writer has no closing record: its tail was cut, or it was killed or still runs"
        )
        faults += [Fault(chain.line, cause) for chain in unclosed]
        if not offset:
            faults.append(Fault(None, "the log is empty"))
    faults += [
        Fault(number, f"the chain that closed with {last} is missing or was rewritten")
        for last, number in vouched.items()
        if last not in closing and last not in broken
    ]
    faults += [
        Fault(None, f"no chain closes with {last}") for last in expect if last not in closing
    ]
    printed = [last for last in closing if last not in vouched]
    return Verdict(events, printed, len(unclosed), faults, list(broken.values()))


def _break_in(chain: _Chain, line: bytes, seq: int, stated: str) -> str | None:
    if chain.closed:
        return f"this line follows its writer's closing record, on line {chain.line}"
    if seq > chain.seq + 1:
        return f"{seq - chain.seq - 1} line(s) before this one were dropped or moved"
    if seq <= chain.seq:
        return f"this line is repeated, or belongs before line {chain.line}"
    body = line.rpartition(_HASH_FIELD)[0]
    digest = sha256(chain.hash.encode(errors="replace") + body).hexdigest()
    if line != body + _HASH_FIELD + digest.encode() + b'"}\n' or digest != stated:
        return "this line was edited: its hash does not match"
    return None

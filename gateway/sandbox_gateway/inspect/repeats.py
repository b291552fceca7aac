"""A turn mostly repeats the one before, so what a sandbox has sent already is not read again.

A *stretch* is some 16 KiB of whole items of one of a body's long lists, such as its messages. It is
checked as a document of its own, and remembered by its SHA-256 with what was found in it. In the
body, a random string takes its place, and what is left is parsed and checked as any body is.

Where a stretch is thought to stand is only a guess, and a wrong one costs only time: unless the
parser finds each of those strings as an item of its list, the whole body is read the plain way. So
is a body that is refused, or near a limit, so that every reason is the plain way's.
"""

import hashlib
import json
import re
import secrets
import zlib
from collections import OrderedDict
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

from sandbox_gateway.http.messages import Refusal
from sandbox_gateway.inspect import pinning
from sandbox_gateway.inspect.cost import Bulk, Cost, Stored, bulk_of
from sandbox_gateway.inspect.document import MAX_NON_ASCII, MAX_VALUES, count_values, parse_noting
from sandbox_gateway.inspect.features import Excerpt, excerpt
from sandbox_policy.sealed import Api, Backend

STRETCH = 16 << 10
_OPENING = 2048  # Stretches are looked up by this many of their first bytes,
_ALIKE = 8  # and so many may share them.
_ROOM = 512 << 10  # Bytes, about, that one sandbox's stretches may take.
_RECORD = 600  # One in which nothing was found.
_SEARCHED, _GUESSES = 128 << 10, 16  # Bounds on the search for lists, in bytes and in tries.

_FIXED = ("tools", "system")  # These do not grow, so their ends are worth a short stretch.
_LISTS = ("messages", "input", "contents", *_FIXED)
_LIST = re.compile(rb'"(%b)" ?: ?\[[ \t\r\n]{0,64}' % "|".join(_LISTS).encode())
_COMMA = re.compile(rb"[ \t\r\n]{0,64},[ \t\r\n]{0,64}")
_PUNCTUATION = re.compile(r"[ \t\r\n]*(.?)[ \t\r\n]*", re.DOTALL)
# It only finds where values end. Each call to Python code lets another thread have the GIL.
_SKIPPER = json.JSONDecoder(parse_int=lambda text: 0, parse_float=lambda text: 0)


class Stretch(NamedTuple):
    key: str  # Its list's.
    opening: int
    digest: bytes
    bulk: Bulk
    values: int
    non_ascii: int
    found: Excerpt
    room: int  # What it takes to remember.


class Place(NamedTuple):
    start: int
    stretch: Stretch

    @property
    def end(self) -> int:
        return self.start + self.stretch.bulk.size


class Abridged(NamedTuple):
    """A body in which each of `stretches` is a string: `token`, and its number."""

    data: bytes
    token: str
    stretches: list[Stretch]


class Seen:
    """One sandbox's stretches. `find` may run on a thread while the loop calls `keep`."""

    def __init__(self) -> None:
        self._alike: dict[tuple[Api, str, int], tuple[Stretch, ...]] = {}  # Newest first.
        self._used: OrderedDict[tuple[Api, str, bytes], Stretch] = OrderedDict()
        self.size = 0

    def find(self, api: Api, data: bytes, own: Mapping[str, Stored]) -> list[Place]:
        places: list[Place] = []
        view, at, unsearched = memoryview(data), 0, _SEARCHED
        unhashed = 2 * len(data)  # However many stretches open alike.
        for _ in range(_GUESSES):
            if not (match := _LIST.search(data, at, at + unsearched)):
                break
            key, unsearched = match[1].decode(), unsearched - (match.end() - at)
            while match:
                at, match = match.end(), None
                for stretch in self._alike.get((api, key, _opening(data, at)), ()):
                    end = at + stretch.bulk.size
                    if end > len(data) or unhashed < end - at or not stretch.found.holds(own):
                        continue
                    unhashed -= end - at
                    if hashlib.sha256(view[at:end]).digest() == stretch.digest:
                        places.append(Place(at, stretch))
                        at, match = end, _COMMA.match(data, end)
                        break
        return places

    def keep(self, api: Api, stretches: Sequence[Stretch]) -> None:
        """A body's start is what repeats, so it is the last to be forgotten."""
        for stretch in reversed(stretches):
            name = api, stretch.key, stretch.digest
            if self._used.get(name) is stretch:
                self._used.move_to_end(name)
                continue
            if name in self._used:
                self._forget(name)
            index = api, stretch.key, stretch.opening
            for oldest in self._alike.get(index, ())[_ALIKE - 1 :]:
                self._forget((api, oldest.key, oldest.digest))
            self._alike[index] = stretch, *self._alike.get(index, ())
            self._used[name] = stretch
            self.size += stretch.room
        while self.size > _ROOM:
            self._forget(next(iter(self._used)))

    def _forget(self, name: tuple[Api, str, bytes]) -> None:
        stretch = self._used.pop(name)
        self.size -= stretch.room
        index = name[0], stretch.key, stretch.opening
        if others := tuple(each for each in self._alike[index] if each is not stretch):
            self._alike[index] = others
        else:
            del self._alike[index]


def abridge(data: bytes, places: Sequence[Place]) -> Abridged:
    token = secrets.token_hex(16)
    return Abridged(_leave_out(data, places, token, 0), token, [each.stretch for each in places])


def read(
    backends: Sequence[Backend],
    endpoint: str | None,
    path: str,
    body: Abridged,
    own: Mapping[str, Stored],
) -> tuple[pinning.Reading, list[Stretch]] | None:
    """What `pinning.read` would give for the whole, and stretches to keep. None if in doubt."""
    if count_values(body.data) + sum(each.values for each in body.stretches) > MAX_VALUES:
        return None
    try:
        new = [
            Place(start, stretch)
            for key, start, end in _split(body)
            if (stretch := _check(backends[0].api, key, body.data[start:end], own))
        ]
        data = _leave_out(body.data, new, body.token, len(body.stretches))
        stretches = body.stretches + [each.stretch for each in new]
        document, notes = parse_noting(data)
        non_ascii = notes.non_ascii + sum(each.non_ascii for each in stretches)
        if non_ascii > MAX_NON_ASCII or not _put_back(document, body.token, stretches):
            return None
        if not all(each.found.holds(own) for each in body.stretches):
            return None
        size, plain, blobs = bulk_of(data)
        for number, stretch in enumerate(stretches):
            stand_in = len(_stand_in(body.token, number))
            size += stretch.bulk.size - stand_in
            plain += stretch.bulk.plain - stand_in
            blobs += stretch.bulk.blobs
        reading = pinning.judge(backends, endpoint, path, document, Bulk(size, plain, blobs), own)
    except (Refusal, ValueError, RecursionError):
        return None
    small = [each.stretch for each in new if each.stretch.room <= _ROOM // 16]
    totals = accumulate(each.room for each in small)
    return reading, [each for each, total in zip(small, totals, strict=True) if total <= _ROOM]


def rewrite(body: Abridged, fitted: Cost | None, hides_usage: bool) -> list[bytes]:
    """`pinning.rewrite` of a body that `read` took: the pieces around its stretches, in order."""
    data = pinning.rewrite(body.data, fitted, hides_usage)
    return re.split(rb'"%b\d+"' % body.token.encode(), data) if body.stretches else [data]


def restore(pieces: list[bytes], data: bytes, places: Sequence[Place]) -> bytes:
    view = memoryview(data)
    whole: list[bytes | memoryview] = [pieces[0]]
    for place, piece in zip(places, pieces[1:], strict=True):
        whole += view[place.start : place.end], piece
    return b"".join(whole)


def _check(api: Api, key: str, data: bytes, own: Mapping[str, Stored]) -> Stretch | None:
    items, notes = parse_noting(b"[%b]" % data)
    if notes.is_infinite:  # Left in the body, where `pinning.rewrite` will meet it.
        return None
    identity = key, _opening(data, 0), hashlib.sha256(data).digest()
    counts = bulk_of(data), count_values(data), notes.non_ascii
    found = excerpt(api, key, items, own)
    return Stretch(*identity, *counts, found, _RECORD + found.size)


def _put_back(document: Any, token: str, stretches: list[Stretch]) -> bool:
    """Whether each stretch was an item of its list, where its findings now stand."""
    missing = {f"{token}{number}": stretch for number, stretch in enumerate(stretches)}
    for key in _LISTS if isinstance(document, dict) else ():
        items = document.get(key)
        for index, item in enumerate(items) if isinstance(items, list) else ():
            if isinstance(item, str) and item in missing and missing[item].key == key:
                items[index] = missing.pop(item).found
    return isinstance(document, dict) and not missing


def _split(body: Abridged) -> Iterator[tuple[str, int, int]]:
    """The key, start and end of each new stretch. Raises ValueError on much that is not JSON."""
    if len(body.data) < STRETCH:
        return
    text = body.data.decode("latin-1")  # So that offsets count bytes.
    sign, at = _sign(text, 0)
    while sign in ("{", ","):
        key, at = _SKIPPER.raw_decode(text, at)
        _, at = _sign(text, at)
        if key in _LISTS and text.startswith("[", at):
            sign, at = _sign(text, at)
            start = at
            while sign != "]" and not text.startswith("]", at):
                item, end = _SKIPPER.raw_decode(text, at)
                sign, at = _sign(text, end)
                if isinstance(item, str) and item.startswith(body.token):
                    start = at
                elif end - start >= (_OPENING if sign == "]" and key in _FIXED else STRETCH):
                    yield key, start, end
                    start = at
            at += sign != "]"  # The list was empty.
        else:
            _, at = _SKIPPER.raw_decode(text, at)
        sign, at = _sign(text, at)


def _sign(text: str, at: int) -> tuple[str, int]:
    match = _PUNCTUATION.match(text, at)
    assert match
    return match[1], match.end()


def _leave_out(data: bytes, places: Sequence[Place], token: str, first: int) -> bytes:
    pieces: list[bytes] = []
    at = 0
    for number, place in enumerate(places, first):
        pieces += data[at : place.start], _stand_in(token, number)
        at = place.end
    return b"".join([*pieces, data[at:]])


def _stand_in(token: str, number: int) -> bytes:
    return f'"{token}{number}"'.encode()


def _opening(data: bytes, at: int) -> int:
    return zlib.crc32(data[at : at + _OPENING])

"""Reads a JSON request so that no server can read it another way."""

import json
import math
import re
import unicodedata
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from sandbox_gateway.http.messages import Refusal, Request
from sandbox_gateway.inspect.coding import take_decoder
from sandbox_gateway.inspect.off_loop import in_thread
from sandbox_gateway.proxy.inspection import Body

_JSON_TYPE = re.compile(rb'application/(?:[\w.-]+\+)?json(?:\s*;\s*charset="?utf-8"?)?', re.I)
_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)
MAX_VALUES = 500_000  # Three bytes of JSON can take a hundred once parsed.
_NOT_COUNTED = bytes(set(range(256)) - set(b",[{"))
# Folding can make a key 18 times as long, and takes time with the square of its length.
_MAX_KEY, MAX_NON_ASCII = 256, 1 << 20
_MAX_DIGITS = 400  # Converting them takes time with the square of this. A double has 309 at most.


@dataclass
class Notes:
    non_ascii: int = 0  # Characters, in the keys that have any such.
    is_infinite: bool = False  # A number is beyond a double's range.


async def read_plain(request: Request, body: Body, limit: int) -> bytes:
    """The whole body, decoded. It goes upstream decoded too, so both sides read the same bytes."""
    data = await body.whole()
    if decoder := take_decoder(request.headers, limit, _undecodable):
        data = await in_thread(decoder.feed, data)
        decoder.end()
        body.replace(data)
    return data


def _undecodable(fault: str) -> Refusal:
    return Refusal(f"the body {fault}, so it cannot be checked")


def require_json_type(request: Request) -> None:
    """Under another type or charset, the same bytes could be a form or a different text."""
    if not _JSON_TYPE.fullmatch((request.header(b"content-type") or b"").strip()):
        raise Refusal("the body can only be checked as Content-Type: application/json, in UTF-8")


def weight(data: bytes) -> int:
    """A body's size for `by_size`. A list or a number costs many times what a byte of text does."""
    start = data[: 1 << 20].translate(None, _NOT_COUNTED)
    return len(data) + 24 * start.count(b"[") + 8 * start.count(b",")


def parse(data: bytes) -> Any:
    """RFC 8259 and nothing more: UTF-8, no NaN, and no key twice."""
    return parse_noting(data)[0]


def parse_noting(data: bytes) -> tuple[Any, Notes]:
    if _has_too_many(data) and _has_too_many(_STRING.sub(b"", data, 2 * MAX_VALUES)):
        raise _too_large(f"over {MAX_VALUES} values")
    notes = Notes()

    def build(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        for key, _ in pairs:
            if not key.isascii():
                notes.non_ascii += len(key)
        if notes.non_ascii > MAX_NON_ASCII:
            raise _too_large(f"over {MAX_NON_ASCII} characters in keys that are not ASCII")
        return _unique(pairs)

    def real(text: str) -> float:
        notes.is_infinite |= math.isinf(number := float(text))
        return number

    try:
        document = json.loads(
            data.decode(),
            object_pairs_hook=build,
            parse_constant=_no_constant,
            # Only in a call to Python code does the parser let another thread have the GIL.
            parse_int=_integer,
            parse_float=real,
        )
    except RecursionError:
        raise Refusal("the body's JSON is nested too deeply to be checked") from None
    except ValueError as error:
        # A decoding error's own text would quote the body.
        place = f" at character {error.pos}" if isinstance(error, json.JSONDecodeError) else ""
        raise Refusal(f"the body is not valid UTF-8 JSON{place}, so it cannot be checked") from None
    return document, notes


def count_values(data: bytes) -> int:
    """No fewer than there are, since what stands in strings is counted too."""
    return len(data.translate(None, _NOT_COUNTED))


def fields(value: dict[str, Any]) -> dict[str, Any]:
    """An object by folded key. Two keys that fold alike are as ambiguous as a duplicate."""
    folded = {fold(key): item for key, item in value.items()}
    if len(folded) != len(value):
        raise Refusal("the body spells one key in two ways, and servers differ on which counts")
    return folded


def fold(key: str) -> str:
    """One spelling for a key: Go servers ignore case, and Google's take snake_case or camelCase."""
    if len(key) > _MAX_KEY:
        raise _too_large(f"a key of over {_MAX_KEY} characters")
    return _fold(key)


def quote(text: object) -> str:
    """Text from the sandbox, made fit to stand in a reason."""
    return ascii(text[:80]) if isinstance(text, str) else f"a JSON {type(text).__name__}"


def _too_large(what: str) -> Refusal:
    return Refusal(f"the body's JSON has {what}, too much to be checked", 413, violation=False)


def _has_too_many(data: bytes) -> bool:
    return len(data) > MAX_VALUES and count_values(data) > MAX_VALUES


@lru_cache(4096)
def _fold(key: str) -> str:
    key = key.partition("\0")[0]  # Where a C string ends.
    return unicodedata.normalize("NFKC", key).upper().lower().replace("_", "").replace("-", "")


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    value = dict(pairs)
    if len(value) != len(pairs):
        raise Refusal("the body has a duplicate JSON key, and servers differ on which counts")
    return value


def _integer(text: str) -> int:
    if len(text) > _MAX_DIGITS:
        raise _too_large(f"a number of over {_MAX_DIGITS} digits")
    return int(text)


def _no_constant(name: str) -> None:
    raise ValueError(name)

"""Which words of a hidden file are secrets. Most, like `NODE_ENV=production`, are not.

One reading serves dotenv, INI, YAML, TOML, JSON and netrc, so a file need not be well formed.
"""

import codecs
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from urllib.parse import unquote

from sandbox_policy.sealed import MIB

SHORTEST = 8
LARGEST_FILE = 4 * MIB

_QUOTED = r""""(?:[^"\\\n]|\\.)*"|'[^'\n]*+'"""
_PAIR = re.compile(
    rf"""(?<![\w.-])([\w.-]++)(?:["']?[ \t]*+(?:=|:(?!//))[ \t]*+|(?<=password)[ \t]++)"""
    rf"""({_QUOTED}|[^\s"'{{\[][^\s"]*+)"""
)
_URL_PASSWORD = re.compile(r"://([^\s/:@]*+):([^\s/@]*+)@")
_PEM = re.compile(r"PRIVATE KEY(?: BLOCK)?-----((?:[^-]|-(?!-))*)-----END")
_PEM_LINE = re.compile(r"[A-Za-z0-9+/]{60,}")
_SECRET_NAME = re.compile(r"(?i)secret|token|pass|pwd|key|auth(?!or)|credential|salt|dsn|webhook")
_OTHER_NAME = re.compile(
    r"(?i)public|publishable|certificate|fingerprint|checksum|integrity|expir"
    r"|(?<!access.key)(?:[_.-]id|(?-i:Id))$|(?:path|file|dir|name|type|host|region|arn)$"
)
_NO_VALUE = re.compile(r"\$[{(]|\$[A-Z_]+$|[<~]|\.{0,2}/[\w.-]+/|\w+://|.*sandbox-placeholder-")
_WORDS = re.compile(r"[a-z_. -]{,31}|[A-Z_. -]+|[A-Z][a-z]+|[\d.:TZ -]{,24}")
_TOKEN = re.compile(r"(?=.*\d)(?=.*[a-z])(?=.*[A-Z])[\w+/=.~-]{20,}", re.ASCII)
_ALONE = re.compile(r"[^\s=:]+=*")
_BLOCK = re.compile(r"-----BEGIN [^-]*-----(?:[^-]|-(?!-))*")


def text_of(data: bytes) -> str | None:
    """None for a file that is not text."""
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        text = data.decode("utf-16", "replace")
    else:
        text = data.decode("utf-8-sig", "surrogateescape")
    return None if "\0" in text else re.sub(r"\r\n?", "\n", text)


def secrets_in(text: str) -> Iterator[tuple[int, str]]:
    """Each with the number of its line. Its name is not given, since that could be a secret too."""
    places = sorted(each for each in _candidates(text) if len(each[1]) >= SHORTEST)
    line, last = 1, 0
    for place, value in places:
        line, last = line + text.count("\n", last, place), place
        yield line, value


def _candidates(text: str) -> Iterator[tuple[int, str]]:
    for key in _PEM.finditer(text):
        # The first lines are the same in many keys, or hold the public half.
        for line in _PEM_LINE.findall(key[1].replace("\\n", "\n"))[-3:]:
            yield key.start(), line
    text = _BLOCK.sub(lambda block: re.sub(r"[^\n]", " ", block[0]), text)
    for url in _URL_PASSWORD.finditer(text):
        if _is_password(password := unquote(url[2])):
            yield url.start(), password
        if _TOKEN.fullmatch(url[1]):
            yield url.start(), url[1]
    for pair in _PAIR.finditer(text):
        name, value = pair[1], _unquoted(pair[2])
        if "webhook" in name.lower() and "://" in value:
            value = "/".join(value.split("/")[3:])
        if _OTHER_NAME.search(name) or not _is_password(value):
            continue
        if _SECRET_NAME.search(name) or _TOKEN.fullmatch(value):
            yield pair.start(), value.removeprefix("Bearer ")
    if _ALONE.fullmatch(alone := text.strip()) and _is_password(alone):
        yield text.index(alone), alone
        return
    for bare in re.finditer(r"(?m)^\S+$", text):
        if _ALONE.fullmatch(bare[0]) and _TOKEN.fullmatch(bare[0]):
            yield bare.start(), bare[0]


def _unquoted(value: str) -> str:
    if value[0] == '"':
        with suppress(ValueError):
            plain: str = json.loads(value)
            return plain.encode(errors="replace").decode().strip()
    return value[1:-1].strip() if value[0] in "\"'" else value.rstrip(",;}]")


def _is_password(value: str) -> bool:
    """Plain words, such as `postgres` and `your-key-here`, are in every honest upload."""
    return not (_NO_VALUE.match(value) or _WORDS.fullmatch(value) or "\n" in value)

"""Each secret is found in each spelling and packing, wherever a piece ends."""

import base64
import gzip
import io
import json
import random
import string
import subprocess
import zipfile
import zlib
from urllib.parse import quote, quote_plus

import pytest

from sandbox_gateway.inspect.leaks.finder import Values
from sandbox_gateway.inspect.leaks.search import Search
from sandbox_gateway.inspect.leaks.spellings import spellings
from sandbox_gateway.inspect.leaks.unpack import STEP, Unpacker

DICE = random.Random(16)
SECRETS = {
    "aws": "wJq8/Xk2+Lm9Zp4Rt7Vb1Nc6Hd3Fs0Gy5/Ua+Ee8",
    "short": "hunter42",
    "signs": 'a$b%c "d\\&<e>?~~~',
    "accents": "pässwörd-🔑-9",
    "long": "".join(DICE.choices(string.ascii_letters + string.digits, k=300)),
}
FINDER = Values([(name, value.encode()) for name, value in SECRETS.items()])


def spelled(text):
    raw = text.encode()
    yield "plain", raw
    yield "hex", raw.hex().encode()
    yield "HEX", raw.hex().upper().encode()
    yield "xxd", (bytes(25) + raw).hex("\n", -30).encode()
    yield "percent", quote(text, safe="").encode()
    yield "path", quote(text).encode()
    yield "form", quote_plus(text).encode()
    yield "percent twice", quote(quote(text, safe="")).encode()
    yield "all percent", b"".join(b"%%%02x" % byte for byte in raw)
    yield "json", json.dumps(text).encode()
    yield "json in utf-8", json.dumps(text, ensure_ascii=False).encode()
    yield "json twice", json.dumps(json.dumps(text)).encode()
    yield "php's json", json.dumps(text).replace("/", "\\/").encode()
    yield "go's json", json.dumps(text).replace("&", "\\u0026").replace("<", "\\u003c").encode()
    units = text.encode("utf-16-be").hex(" ", 2).split()
    yield "all escapes", "".join(f"\\u{unit}" for unit in units).encode()
    for before in (0, 1, 2, 50, 51, 52):
        around = b"k" * before + raw + b"\n"
        yield f"base64 {before}", base64.b64encode(around)
        yield f"base64url {before}", base64.urlsafe_b64encode(around).rstrip(b"=")
        yield f"base64 in a query {before}", quote(base64.b64encode(around), safe="").encode()
        yield f"base64 in lines {before}", base64.encodebytes(around)
        yield f"lines in json {before}", json.dumps(base64.encodebytes(around).decode()).encode()


def found(*pieces, **how):
    search = Search([FINDER], Unpacker(**how))
    return {name for piece in pieces for name in search.feed(piece)} - {""}


def at_every_cut(data, **how):
    return {frozenset(found(data[:cut], data[cut:], **how)) for cut in range(len(data))}


@pytest.mark.parametrize("name", SECRETS)
def test_each_spelling_at_every_cut(name):
    for spelling, data in spelled(SECRETS[name]):
        assert at_every_cut(b"x=" + data + b"&y") == {frozenset([name])}, spelling
        assert found(*(bytes([byte]) for byte in data)) == {name}, spelling


@pytest.mark.parametrize("name", SECRETS)
def test_another_value_is_not_found(name):
    text = SECRETS[name]
    for place in (-2, -6):
        for spelling, data in spelled(text[:place] + "#" + text[place + 1 :]):
            assert not found(data), spelling


def zipped(data):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("stored", b"first", zipfile.ZIP_STORED)
        archive.writestr("other", b"second")
        archive.writestr("secret", data)
    return file.getvalue()


TEXT = b"some text, some text, " * 9 + SECRETS["aws"].encode() + b" and more text"
PACKED = {
    "gzip": (gzip.compress(TEXT), {"coding": 31}),
    "deflate": (zlib.compress(TEXT), {"coding": 15}),
    "a second member": (gzip.compress(b"first") + gzip.compress(TEXT), {"coding": 31}),
    "a form's file": (b"--x\r\n\x1f\x8b\x08\xff\r\n" + gzip.compress(TEXT) + b"\r\n--x--", {}),
    "zip": (zipped(TEXT), {}),
}


@pytest.mark.parametrize("name", PACKED)
def test_each_packing_at_every_cut(name):
    data, how = PACKED[name]
    assert not FINDER.hits(data)
    assert at_every_cut(data, **how) == {frozenset(["aws"])}
    assert found(*(bytes([byte]) for byte in data), **how) == {"aws"}


def test_a_git_pack(tmp_path):
    def git(*words, given=None):
        done = subprocess.run(["git", *words], cwd=tmp_path, input=given, capture_output=True)
        return done.stdout

    git("init")
    blobs = [DICE.randbytes(200), TEXT, b"last"]
    ids = b"".join(git("hash-object", "-w", "--stdin", given=blob) for blob in blobs)
    pack = git("pack-objects", "--stdout", given=ids)
    assert not found(pack)
    assert at_every_cut(pack, packed=True) == {frozenset(["aws"])}


def test_there_is_no_size_past_which_it_stops_and_no_step_is_long():
    bomb = gzip.compress(bytes(40 << 20) + TEXT, 1)
    assert max(map(len, Unpacker().feed(bomb))) == STEP
    assert found(bomb) == {"aws"}
    for shift in range(-45, 5):
        assert found(bytes(STEP + shift) + SECRETS["aws"].encode()) == {"aws"}


@pytest.mark.parametrize("name", SECRETS)
def test_the_work_of_a_scan_depends_on_a_values_end_alone(name):
    """Or a command that times its requests could find the whole value, a piece at a time."""
    text = SECRETS[name]
    shown = min(8, len(text) // 2)
    other = "".join("q" if each.isascii() else each for each in text[:-shown]) + text[-shown:]
    ours, theirs = ([each.expression for each in spellings(v.encode())] for v in (text, other))
    assert ours == theirs
    nearly = text[: -shown - 1] + "#" + text[-shown:]
    for spelling, data in (*spelled(other), *spelled(nearly)):
        assert FINDER.hits(data) and not found(data), spelling


def test_values_that_end_alike_and_a_near_miss_before_the_real_one():
    finder = Values([(name, f"{name}@example.org".encode()) for name in ("ann", "robert", "eve")])
    text = b"joe@example.org \\ud83d%ff robert%40example.org ann@example.org"
    assert set(finder.names(text, finder.hits(text))) == {"", "ann", "robert"}


def test_random_values_in_each_spelling_and_at_each_column():
    dice = random.Random(17)
    signs = string.ascii_letters + string.digits + string.punctuation * 2 + " \tä語🔑"
    values = ["".join(dice.choices(signs, k=dice.randint(8, 40))) for _ in range(60)]
    finder = Values([(value, value.encode()) for value in values])
    for value in values:
        lines = [base64.encodebytes(b"k" * before + value.encode()) for before in range(57)]
        for data in (*dict(spelled(value)).values(), *lines):
            assert value in finder.names(data, finder.hits(data)), data

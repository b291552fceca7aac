import base64
import html
import json
from urllib.parse import quote, quote_plus

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sandbox_gateway.inspect.scrub import Patterns, Scrubber

SECRET = b'tok/3n+with=odd&"chars" ~~~???9Zq'
TEXT = SECRET.decode()
PATTERNS = Patterns([SECRET])
FORMS = {
    "plain": SECRET,
    "json": json.dumps(TEXT)[1:-1].replace("/", "\\/").encode(),
    "json-unicode": "".join(f"\\u{code:04X}" for code in SECRET).encode(),
    "percent": quote(TEXT, safe="").encode(),
    "percent-twice": quote(quote(TEXT)).encode(),
    "form": quote_plus(TEXT).encode(),
    "html": html.escape(TEXT).encode(),
    "html-numeric": "".join(f"&#x{code:04x};" for code in SECRET).encode(),
    "hex": SECRET.hex().encode(),
}


def scrubbed(pieces, **options):
    scrubber = Scrubber(PATTERNS, **options)
    return b"".join(map(scrubber.feed, pieces)) + scrubber.end()


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_a_key_is_masked_wherever_the_body_is_cut(form):
    body, masked = (b"[" + middle + b"]" for middle in (form, b"*" * len(form)))
    for cut in range(len(body)):
        assert scrubbed([body[:cut], body[cut:]]) == masked
    assert scrubbed(bytes([byte]) for byte in body) == masked


@pytest.mark.parametrize("encode", [base64.b64encode, base64.urlsafe_b64encode])
@pytest.mark.parametrize("user", [b"", b"a:", b"ab:", b"abc:"])
def test_base64_is_masked_at_every_alignment(encode, user):
    body = encode(user + SECRET + b"!")
    masked = scrubbed(bytes([byte]) for byte in body)
    assert len(masked) == len(body)
    assert masked.count(b"*") >= len(SECRET) * 4 // 3 - 1


@settings(derandomize=True, deadline=None)
@given(st.lists(st.binary(max_size=400) | st.just(SECRET[:-1] + b"\n")), st.booleans())
def test_a_body_without_a_key_is_unchanged(pieces, framed):
    assert scrubbed(pieces, framed=framed) == b"".join(pieces)


def test_an_event_is_never_kept_back():
    event = b'data: {"text": "tok"}\n\n'
    assert Scrubber(PATTERNS).feed(event) == event


def test_what_is_kept_back_does_not_tell_a_right_guess_from_a_wrong_one():
    assert Scrubber(PATTERNS).feed(b"\ntok/3") == Scrubber(PATTERNS).feed(b"\nxyz/4") == b"\n"


def test_what_is_kept_back_is_bounded():
    assert len(Scrubber(PATTERNS).feed(b"a" * 100_000)) == 100_000 - PATTERNS.longest


def test_a_whole_grpc_message_passes_at_once_and_a_cut_one_is_still_masked():
    def frame(payload):
        return b"\0" + len(payload).to_bytes(4) + payload

    body = frame(b"hello") + frame(SECRET) + frame(b"bye")
    for cut in range(len(body)):
        scrubber = Scrubber(PATTERNS, framed=True)
        passed = scrubber.feed(body[:cut]) + scrubber.feed(body[cut:])
        assert passed == body.replace(SECRET, b"*" * len(SECRET))

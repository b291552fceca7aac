"""The targets that read a stream, in which it must not matter where one read ends."""

import base64
import gzip
import json
import re
import struct
import zlib
from contextlib import suppress
from unittest.mock import patch

from fuzz.targets import pieces, target
from sandbox_gateway.http.messages import Refusal
from sandbox_gateway.inspect import pinning, repeats
from sandbox_gateway.inspect.clouds.eventstream import FrameScrubber
from sandbox_gateway.inspect.clouds.meter import BedrockMeter
from sandbox_gateway.inspect.leaks.unpack import STEP, Unpacker
from sandbox_gateway.proxy.frames import Frames
from sandbox_gateway.proxy.h2_batches import Batches, Breach
from sandbox_policy.sealed import Backend
from sandbox_runner.cli.sequences import Sequences

_CLIPBOARD = re.compile(r"\x1b\][\x00-\x1f\x7f]*0*52|[\x18\x80-\x9f\udc80-\udc9f]")


def _shown(parts, clipboard=False):
    return b"".join(map(Sequences(clipboard).passed, parts))


@target(
    b"\1a\x1b[1;31mb\x1b]52;c;YQ==\x07\x1b]0;t\x1b\\\x1b]52;c;?\x1b\\\x1b(B\x1b[21t",
    b"\2\x1b\x1b[i]52;c;YQ==\x18\xc2\x9d52;c;YQ==\x9c\xe2\x82\xac\x1bPtmux;\x1b\x1b]52;;\x07",
    b"\3\x1b]8;;https://h\x1b\\\x1b_Ga=T,t=d;YQ==\x1b\\\x1bP0q#0~\x1b\\\x1bP$qm\x1b\\",
)
def terminal_output(data):
    """Nothing shown reaches the clipboard, and a second filter would take nothing more out."""
    shown = _shown([data[1:]])
    assert _shown(pieces(data)) == shown
    assert not _CLIPBOARD.search(shown.decode(errors="surrogateescape"))
    assert _shown([shown + b"."]) == shown + b"."  # The dot ends a character that has only begun.
    assert not re.search(rb"\x1b\]52;\w*;\?", _shown([data[1:]], clipboard=True))


def _event(inner):
    """Fuzzing would never find the two CRCs. A byte 1 ends the headers."""
    headers, _, payload = inner.rpartition(b"\1")
    lengths = struct.pack("!II", 16 + len(headers + payload), len(headers))
    start = lengths + zlib.crc32(lengths).to_bytes(4) + headers + payload
    return start + zlib.crc32(start).to_bytes(4)


def _masked(data):
    return data.replace(b"key", b"***")


def _through_bedrock(parts):
    scrubber, meter = FrameScrubber(_masked), BedrockMeter(1 << 20)
    passed = b"".join(map(scrubber.feed, parts)) + scrubber.end()
    assert b"".join(map(meter.feed, parts)) == b"".join(parts)
    meter.end()
    return passed, meter.tokens, meter.failed


_START = b'{"type":"message_start","message":{"usage":{"input_tokens":3}}}'


@target(
    b'\7:event-type\1{"bytes":"%b"}\2{"delta":"a key"}' % base64.b64encode(_START),
    b'\5{"usage":{"inputTokens":2,"outputTokens":5}}\2:message-type\7\0\5error\1{}',
    b"\3" + _event(b"a\1key"),
)
def bedrock_events(data):
    """As they are, the bytes may be refused. In sound frames, they come out masked and sound."""
    with suppress(Refusal):
        assert len(_through_bedrock(pieces(data))[0]) == len(data[1:])
    inners = data[1:].split(b"\2")[:20]
    stream = b"".join(map(_event, inners))
    found = _through_bedrock([stream])
    assert _through_bedrock(pieces((data[:1] or b"\0") + stream)) == found
    if not any(b"k\1ey" in each or b"ke\1y" in each for each in inners):
        assert found[0] == b"".join(_event(_masked(each)) for each in inners)


def _frame(kind, flags, stream, payload=b""):
    return len(payload).to_bytes(3) + bytes([kind, flags]) + stream.to_bytes(4) + payload


def _batched(parts, of_client):
    """As a connection does it."""
    batches, unread = Batches(of_client, 64), b""
    for part in [bytes(24 * of_client), *parts]:
        unread, at = unread + part, 0
        try:
            while (end := batches.end(unread, at)) != at:
                assert at < end <= len(unread)
                at = end
        except Breach as breach:
            return breach.why
        unread = unread[at:]
        assert len(unread) < 14
    return batches.frames, batches.late, unread


@target(
    b"\1" + _frame(1, 0, 1, b"ab") + _frame(9, 4, 1, b"c") + _frame(0, 1, 1, b"d") * 2,
    b"\4" + _frame(2, 0, 3, b"\0\0\0\1\7") + _frame(1, 4, 3) + _frame(3, 0, 3, bytes(4)),
    b"\7" + _frame(5, 0, 1, bytes(40)) + _frame(9, 0, 1, bytes(20)) + _frame(1, 5, 1) * 2,
)
def http2_batches(data):
    for of_client in (True, False):
        assert _batched(pieces(data), of_client) == _batched([data[1:]], of_client)


def _relayed(parts):
    """The messages that a check sees, and the frames that then leave."""
    frames, seen = Frames(), []
    for part in parts:
        for piece in frames.read(part):
            seen.append((piece.frame.opcode, piece.data, piece.end))
            frames.write(piece, piece.data)
    return seen, frames.take()


@target(
    b"\1\x01\x82\0\0\0\0a\xc3\x89\x81\0\0\0\0p\x80\x81\0\0\0\0\xa9\x88\x84\0\0\0\0\x03\xe8ok",
    b"\3\x82\x83abcdxyz\x8a\x80abcd\x82\xfe\0\x7e\0\0\0\0%b\x88\x80abcd" % bytes(126),
)
def websocket_frames(data):
    """What leaves has the messages that were seen, and no others."""
    try:
        seen, sent = _relayed([data[1:]])
    except Refusal:
        return
    assert _relayed(pieces(data))[0] == seen == _relayed([sent])[0]


def _zipped(plain):
    head = b"PK\3\4" + struct.pack("<4xH16xHH", 8, 1, 2) + b"nxx"
    return head + zlib.compress(plain, 1, -15)


def _unpacked(parts, **options):
    unpacker = Unpacker(**options)
    found = [plain for part in parts for plain in unpacker.feed(part)]
    assert all(len(plain) <= STEP for plain in found)
    return b"".join(found), unpacker.broken


@target(
    b"\3" + gzip.compress(b"text " * 9, mtime=0) + b"PK\3" + _zipped(b"more"),
    b"\1PACK" + zlib.compress(b"blob") + b"\x78" + zlib.compress(bytes(300)),
)
def packed_bodies(data):
    """As a body, the bytes are broken if zlib says so. Packed in one, all of them are found."""
    cut, plain = data[:1] or b"\0", data[1:]
    _unpacked(pieces(data), packed=True)
    broken = _unpacked(pieces(data), coding=31)[1]
    try:
        zlib.decompressobj(31).decompress(plain)
    except zlib.error:
        assert broken
    else:
        assert not broken
    body = b"PK" + gzip.compress(plain, 1, mtime=0) + b"\x1f" + _zipped(plain)
    assert _unpacked(pieces(cut + body))[0] == plain * 2
    assert _unpacked(pieces(cut + b"x" + zlib.compress(plain, 1)), packed=True)[0] == plain


_ROUTE = [Backend("anthropic", "", "", "", 0, "", models=("m",))], "messages", "/v1/messages"
_TURN = (
    b'{"model":"m","max_tokens":9,"tools":[{"name":"f"}],"messages":[{"role":"user","content":'
    b'"one"},{"role":"user","content":[{"type":"text","text":"\xc3\xa9"}]}%b]}'
)
_URL = b',{"content":[{"type":"image","source":{"type":"url","url":"https://h"}}]}'


def _facts(reading):
    return reading._replace(cost=reading.cost and (vars(reading.cost), reading.cost.most))


@target(_TURN % b"", _TURN % _URL, _TURN % b',{"content":[{"role":"user","content":"one"}]}')
def repeated_turns(data):
    """Whatever the quick way takes, the plain way takes too, and reads and rewrites alike."""
    seen = repeats.Seen()
    with patch.multiple(repeats, STRETCH=24, _OPENING=8):
        for body in (_TURN % b"", data):
            places = seen.find("anthropic", body, {})
            short = repeats.abridge(body, places)
            if (read := repeats.read(*_ROUTE, short, {})) is None:
                assert body is data
                return
            seen.keep("anthropic", short.stretches + read[1])
    assert _facts(read[0]) == _facts(pinning.read(*_ROUTE, data, {}))
    with suppress(Refusal):
        whole = repeats.restore(repeats.rewrite(short, None, False), data, places)
        assert json.loads(whole) == json.loads(data)

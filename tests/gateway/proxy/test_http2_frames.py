"""HTTP/2 frame by frame: limits, turns, and agreement with h2, which shares no code with ngh2."""

import random
import re

import h11
import pytest
from h2 import events
from h2.config import H2Configuration
from h2.connection import H2Connection
from h2.errors import ErrorCodes
from h2.exceptions import ProtocolError
from h2.settings import SettingCodes
from hpack import Encoder
from hyperframe import frame

from fuzz.wired import Wired, read_with_h11
from sandbox_gateway.http.framing import HOP_BY_HOP

OPENING = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + frame.SettingsFrame().serialize()
PLACE = [(":scheme", "https"), (":authority", "h")]
GET = [(":method", "GET"), *PLACE, (":path", "/ok")]
POST = [(":method", "POST"), *PLACE, (":path", "/ok")]


@pytest.fixture
def wired():
    wired = Wired(h2=True)
    yield wired
    wired.close()


def talk(wired, peer):
    """Hand over what `peer` has to say, and return what it makes of the answer."""
    wired.feed(peer.data_to_send())
    wired.settle()
    said, wired.tape.data = wired.tape.data, b""
    return peer.receive_data(said)


def connect(wired):
    peer = H2Connection()
    peer.initiate_connection()
    talk(wired, peer)
    return peer


def stream_frames(dice, stream, encode):
    """A request's frames. They are made one by one, since heads are coded in the order sent."""
    pieces = [dice.randbytes(dice.randrange(40)) for _ in range(dice.randrange(3))]
    names = dice.choices(
        ["a", "accept", "cookie", "x-long-name", "user-agent"], k=dice.randrange(5)
    )
    fields = [(name, "".join(dice.choices("ab=;,/~Z", k=dice.randrange(1, 30)))) for name in names]
    if sized := dice.random() < 0.5:
        fields.append(("content-length", str(sum(map(len, pieces)))))
    head = [(":method", "PUT" if pieces else "GET"), *PLACE, (":path", f"/ok/{stream}"), *fields]
    block = encode(head, huffman=dice.random() < 0.5)
    cut = dice.choice([len(block), dice.randrange(len(block))])
    flags = ["END_HEADERS"] * (cut == len(block)) + ["END_STREAM"] * (not pieces)
    text = frame.HeadersFrame(stream, block[:cut], flags=flags).serialize()
    if block[cut:]:
        text += frame.ContinuationFrame(stream, block[cut:], flags=["END_HEADERS"]).serialize()
    yield text
    trailers = pieces and not sized and dice.random() < 0.3
    for left, piece in zip(range(len(pieces), 0, -1), pieces, strict=True):
        padding = dice.choice([0, 0, 7])
        flags = ["PADDED"] * bool(padding) + ["END_STREAM"] * (left == 1 and not trailers)
        yield frame.DataFrame(stream, piece, flags=flags, pad_length=padding).serialize()
    if trailers:
        last = encode([("x-sum", "1")])
        yield frame.HeadersFrame(stream, last, flags=["END_HEADERS", "END_STREAM"]).serialize()


def conversation(dice):
    encode, frames, under_way = Encoder().encode, [], []
    waiting = [stream_frames(dice, stream, encode) for stream in (5, 3, 1)]
    while waiting or under_way:
        if waiting and (not under_way or dice.random() < 0.5):
            under_way.append(stream := waiting.pop())
        else:
            stream = dice.choice(under_way)
        frames.append(
            next(stream, None) or under_way.remove(stream) or frame.PingFrame().serialize()
        )
    return frames


def forwarded(wired):
    for upstream in wired.upstreams:
        (head, *rest), _ = read_with_h11(h11.Connection(h11.SERVER), upstream.transport.data)
        body = b"".join(part.data for part in rest if isinstance(part, h11.Data))
        yield head.method, head.target, end_to_end(head.headers), body


def end_to_end(fields):
    ours = HOP_BY_HOP | {b"host", b"content-length"}
    return sorted((name, value) for name, value in fields if name not in ours and name[:1] != b":")


def read_by_both(frames, dice):
    """What the gateway sent on, and what h2 read, up to where h2 gives up."""
    wired, other, read = Wired(h2=True), H2Connection(H2Configuration(client_side=False)), {}
    other.initiate_connection()
    for text in [OPENING, *frames]:
        cut = dice.randrange(len(text))
        wired.feed(text[:cut]), wired.feed(text[cut:]), wired.settle()
        try:
            happened = other.receive_data(text)
        except ProtocolError:
            break
        if any(isinstance(event, events.ConnectionTerminated) for event in happened):
            break  # h2 reads nothing after a GOAWAY.
        for event in happened:
            if isinstance(event, events.RequestReceived):
                head = dict(event.headers)
                fields = end_to_end(event.headers)
                read[event.stream_id] = head[b":method"], head.get(b":path"), fields, bytearray()
            elif isinstance(event, events.DataReceived):
                read[event.stream_id][3].extend(event.data)
    sent = list(forwarded(wired))
    wired.close()
    return sent, list(read.values())


def test_valid_frames_are_read_as_h2_reads_them():
    for seed in range(60):
        dice = random.Random(seed)
        sent, read = read_by_both(conversation(dice), dice)
        assert sent == read and len(sent) == 3, seed


@pytest.mark.parametrize("seeds", [300, pytest.param(10_000, marks=pytest.mark.long)])
def test_damaged_frames_send_on_nothing_that_h2_does_not_read(seeds):
    counts = set()
    for seed in range(seeds):
        dice = random.Random(seed)
        frames = [bytearray(text) for text in conversation(dice)]
        text = dice.choice(frames)
        text[dice.randrange(3, len(text))] ^= 1 << dice.randrange(8)
        sent, read = read_by_both(map(bytes, frames), dice)
        counts.add(len(sent))
        for method, path, fields, body in sent:
            assert any(
                (method, fields) == (theirs[0], theirs[2])
                and theirs[3].startswith(body)
                and (path == theirs[1] or not re.fullmatch(rb"(/\w+)+", theirs[1]))  # Canonical.
                for theirs in read
            ), seed
    assert counts == {0, 1, 2, 3}


def test_a_flood_of_frames_is_read_over_many_turns(wired):
    peer, wired.client.turn = connect(wired), 0.0
    for _ in range(640):
        peer.ping(bytes(8))
    peer.send_headers(1, GET, True)
    wired.feed(peer.data_to_send())
    assert wired.client.behind and not wired.upstreams
    wired.settle()
    assert len(peer.receive_data(wired.tape.data)) == 640 and len(wired.upstreams) == 1


@pytest.mark.parametrize(("count", "lives"), [(60, True), (80, False)])
def test_a_head_may_not_go_on_for_ever(wired, count, lives):
    head = frame.HeadersFrame(1, Encoder().encode(GET), flags=["END_STREAM"]).serialize()
    last = frame.ContinuationFrame(1, flags=["END_HEADERS"]).serialize()
    wired.feed(OPENING + head + frame.ContinuationFrame(1).serialize() * count + last)
    wired.settle()
    assert (len(wired.upstreams), wired.tape.closed) == (lives, not lives)


@pytest.mark.parametrize(("count", "lives"), [(10, True), (20, False)])
def test_a_short_head_may_not_stand_for_a_huge_one(wired, count, lives):
    peer = connect(wired)
    peer.send_headers(1, [*GET, *[("a", "b" * 4000)] * count], True)
    talk(wired, peer)
    assert (wired.upstreams, wired.tape.closed) == ([], not lives)


@pytest.mark.parametrize(("count", "lives"), [(900, True), (1500, False)])
def test_streams_may_not_be_reset_without_end(wired, count, lives):
    block, text = Encoder().encode, OPENING
    for stream in range(1, 2 * count, 2):
        text += frame.HeadersFrame(stream, block(GET), flags=["END_HEADERS"]).serialize()
        text += frame.RstStreamFrame(stream, ErrorCodes.CANCEL).serialize()
    wired.feed(text)
    wired.settle()
    assert wired.tape.closed != lives


def test_a_peer_that_asks_and_reads_no_answer_is_read_no_more(wired):
    peer, paused = connect(wired), []
    wired.tape.pause_reading = lambda: paused.append(True)
    wired.client.turn = 60.0
    for full in (False, True):
        if full:
            wired.client.pause_writing()
        for _ in range(2100):
            peer.increment_flow_control_window(1)
        talk(wired, peer)
        assert bool(paused) == full


@pytest.mark.parametrize(("count", "lives"), [(4, True), (5, False)])
def test_a_stalled_upload_may_not_pass_its_window(wired, count, lives):
    peer = connect(wired)
    peer.send_headers(1, POST)
    talk(wired, peer)
    wired.upstreams[0].exchange.upstream_blocked(True)
    wired.upstreams[0].pause_writing()
    wired.feed(frame.DataFrame(1, bytes(16384)).serialize() * 2 * count)
    stopped = events.StreamReset | events.ConnectionTerminated
    assert any(isinstance(event, stopped) for event in talk(wired, peer)) != lives


def test_streams_take_turns_at_the_connections_window(wired):
    peer, got = connect(wired), {1: 0, 3: 0, 5: 0}
    peer.update_settings({SettingCodes.INITIAL_WINDOW_SIZE: 1 << 30})
    for stream in got:
        peer.send_headers(stream, GET, True)
        talk(wired, peer)
    for upstream in wired.upstreams:
        upstream.data_received(b"HTTP/1.1 200 OK\r\n\r\n")
    for _ in range(30):
        for upstream in wired.upstreams:
            if not upstream.exchange.client.blocked:
                upstream.data_received(bytes(100_000))
        for event in talk(wired, peer):
            if isinstance(event, events.DataReceived):
                got[event.stream_id] += len(event.data)
                peer.acknowledge_received_data(len(event.data), event.stream_id)
    assert min(got.values()) >= max(got.values()) - 100_000 > 0


def test_an_early_error_is_whole_before_a_client_can_stop_short(wired):
    peer = connect(wired)
    peer.send_headers(1, [*POST, ("content-length", "9")])
    talk(wired, peer)
    wired.upstreams[0].data_received(b"HTTP/1.1 413 No\r\nContent-Length: 3\r\n\r\n")
    assert talk(wired, peer) == []
    wired.upstreams[0].data_received(b"why")
    head, body, end = talk(wired, peer)
    assert (head.headers[0][1], body.data, type(end)) == (b"413", b"why", events.StreamEnded)


@pytest.mark.parametrize("late", ["DATA", "HEADERS"])
def test_a_frame_after_the_clients_own_reset_is_an_error(wired, late):
    peer = connect(wired)
    peer.send_headers(1, POST)
    peer.reset_stream(1)
    assert talk(wired, peer) == []
    head = frame.HeadersFrame(1, flags=["END_HEADERS", "END_STREAM"])
    wired.feed((frame.DataFrame(1, b"a") if late == "DATA" else head).serialize())
    answer, _ = frame.Frame.parse_frame_header(memoryview(wired.tape.data[:9]))
    assert type(answer) is (frame.RstStreamFrame if late == "DATA" else frame.GoAwayFrame)
    assert wired.tape.data[-1] == ErrorCodes.STREAM_CLOSED
    assert wired.tape.closed == (late == "HEADERS")


@pytest.mark.parametrize("place", ["name", "value", "trailer's name", "trailer's value"])
def test_the_engine_passes_no_byte_that_would_end_a_field_in_http1(place):
    """Nothing of ours looks again, so a new version of the engine must keep to this."""
    passed = set()
    for byte in b"a\0\r\n\x7f" + b": \t" * place.endswith("name"):
        odd = b"x%cy" % byte
        field = [(odd, b"marked") if place.endswith("name") else (b"marked", odd)]
        head, last = ([], field) if place.startswith("trailer") else (field, [("x-sum", "1")])
        wired, encode = Wired(h2=True), Encoder().encode
        for each in (
            OPENING,
            frame.HeadersFrame(1, encode(POST + head), flags=["END_HEADERS"]).serialize(),
            frame.DataFrame(1, b"body").serialize(),
            frame.HeadersFrame(1, encode(last), flags=["END_HEADERS", "END_STREAM"]).serialize(),
        ):
            wired.feed(each), wired.settle()
        if any(b"marked" in upstream.transport.data for upstream in wired.upstreams):
            passed.add(byte)
        wired.close()
    assert passed == {ord("a")}

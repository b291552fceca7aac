"""Real curl gets through the gateway what it gets directly, however sloppy the server is."""

import json
import random
import subprocess

import pytest

from support.datapath import HOST

MENDED = "mended in the reply: "
BODY = b"ab\r\n\r\ncd"
LENGTH, CHUNKS = b"Content-Length: 8", b"Transfer-Encoding: chunked"
CHUNKED = b"3\r\nab\r\r\n5\r\n\n\r\ncd\r\n0\r\n\r\n"
# Each part of a reply: its strict forms under "", and its sloppy ones under what the log says.
STATUSES = {
    "": [b"HTTP/1.1 200 OK", b"HTTP/1.1 404", b"HTTP/1.1 299 Caf\xe9"],
    "spaces before the status": [b"HTTP/1.1  200 OK"],
    "a control character": [b"HTTP/1.1 200 O\x01K"],
}
FIELDS = {
    "": [b"X-A: b c", b"X-A:b c \t", b"X-A: b c\r\nX-B:", b"X-A: b c\r\nX-B: \xff"],
    "a folded field": [b"X-A: b\r\n c", b"X-A: b\r\n\tc", b"X-A: b c\r\nX-B: 1\r\n " + CHUNKS],
    "a space before a colon": [b"X-A: b c\r\nX-B : 1"],
    "a line that is no field": [b"X-A: b c\r\nX (B): 1"],
    "a control character": [b"X-A: b c\r\nX-B: \x01\x7f", b"X-A: b c\r\nX-B: 1\rContent-Length: 1"],
}
FRAMINGS = {
    "": [
        ([LENGTH], BODY),
        ([b"content-length:008 "], BODY),
        ([b"Transfer-Encoding: Chunked"], CHUNKED),
        ([CHUNKS], b"08;a=b\r\n%b\r\n0\r\nT: 1\r\n\r\n" % BODY),
    ],
    "a repeated length": [([LENGTH, LENGTH], BODY), ([LENGTH + b", 8"], BODY)],
    "a length with chunks": [([LENGTH, CHUNKS], CHUNKED), ([CHUNKS, LENGTH + b"0"], CHUNKED)],
    "a needless transfer coding": [
        ([b"Transfer-Encoding: identity", LENGTH], BODY),
        ([CHUNKS, CHUNKS], CHUNKED),
    ],
    "a space after a chunk size": [
        ([CHUNKS], b"8 \r\n%b\r\n0  \r\n\r\n" % BODY),
        ([CHUNKS], b"8 ;a\r\n%b\r\n0\r\n\r\n" % BODY),
    ],
}
LINE_ENDS = {"": [b"\r\n"], "a bare line feed": [b"\n"]}
PARTS = STATUSES, FIELDS, FRAMINGS, LINE_ENDS
AMBIGUOUS = [
    ([LENGTH, b"Content-Length: 7"], BODY),
    ([LENGTH + b", 7"], BODY),
    ([LENGTH + b"\r\n 0"], BODY),
    ([LENGTH + b"x"], BODY),
    ([b"Content-Length: -8"], BODY),
    ([b"Content-Length : 7"], BODY),
    ([b"Content-Length\x0b: 7"], BODY),
    ([b"Transfer-Encoding : chunked", LENGTH], CHUNKED),
    ([CHUNKS + b", identity"], CHUNKED),
    ([b"Transfer-Encoding: xchunked", LENGTH], CHUNKED),
    ([b"X-B: \0", LENGTH], BODY),
    ([CHUNKS], b"3\n\nab\r\n0\r\n\r\n"),  # A lenient llhttp would read "ab\r".
    ([CHUNKS], b"0x8\r\n%b\r\n0\r\n\r\n" % BODY),
    ([CHUNKS], b"0 8\r\n%b\r\n0\r\n\r\n" % BODY),
    ([CHUNKS], b"7\r\n%b\r\n0\r\n\r\n" % BODY),
]


def written(status, field, framing, end):
    head = b"\r\n".join([status, field, *framing[0], b"", b""])
    return head.replace(b"\r\n", end) + framing[1]


def generate(rng, count):
    """Each form alone and then mixtures, as a reply and the faults in it."""
    forms = [[(fault, form) for fault in part for form in part[fault]] for part in PARTS]
    plain = [part[0] for part in forms]
    alone = [[*plain[:n], form, *plain[n + 1 :]] for n, part in enumerate(forms) for form in part]
    mixed = [[rng.choice(part) for part in forms] for _ in range(count)]
    return [
        (written(*(form for _, form in case)), {fault for fault, _ in case if fault})
        for case in alone + mixed
    ]


@pytest.fixture
def fetch(rig, scripted, upstreams, tmp_path):
    def fetch(replies, route):
        """What curl made of each reply, each one's events, and the connection that served it."""
        served = {}

        def script(wire):
            while head := wire.head():
                number = int(head.split()[1][1:])
                served[number] = wire
                wire.send(replies[number])
                if route == "direct":
                    return

        server = scripted(script)
        gateway = rig(f"GET {server.url} -> allow")
        flags = ["--cacert", gateway.ca_file, "--proxy", gateway.proxy, "--noproxy", "", route]
        if route == "direct":
            flags = ["--cacert", upstreams.ca_file, "--noproxy", "*"]
            flags += ["--resolve", f"{HOST}:{server.port}:127.0.0.1"]
        folder = tmp_path / route
        said = "%{exitcode}|%{http_code}|%header{x-a}|%{http_version}\n"
        command = ["curl", "-qs", "-m20", *flags, "-w", said, "--create-dirs", "-o", folder / "#1"]
        urls = f"{server.url}/[0-{len(replies) - 1}]"
        lines = subprocess.run([*command, urls], capture_output=True, text=True).stdout.splitlines()
        assert len(lines) == len(replies)
        got, events = [], []
        for number, line in enumerate(lines):
            code, status, field, version = line.split("|")
            assert version == ("2" if route == "--http2" else "1.1") or code != "0", line
            file = folder / str(number)
            got.append((int(code), int(status), field.split(), file.exists() and file.read_bytes()))
            events.append([e for e in gateway.events if e["url"] == f"{server.url}/{number}"])
        return got, events, served

    return fetch


@pytest.mark.parametrize("count", [40, pytest.param(1500, marks=pytest.mark.long)])
def test_a_reply_with_one_reading_arrives_as_it_does_directly(fetch, count):
    cases = generate(random.Random(13), count)
    no_content = b"HTTP/1.1 204 None\r\nX-A: b c\r\nContent-Length: 8\r\n\r\n"
    cases.append((no_content, {"framing on a 204"}))
    replies = [reply for reply, _ in cases]
    direct, _, _ = fetch(replies, "direct")
    for reply, (code, status, field, body) in zip(replies, direct, strict=True):
        assert (code, field) == (0, ["b", "c"]) and (body == BODY or status == 204), reply
    for version in ("--http1.1", "--http2"):
        through, events, served = fetch(replies, version)
        for number, (reply, faults) in enumerate(cases):
            assert through[number] == direct[number], (version, reply, events[number])
            logged = {text for event in events[number] for text in event.get("altered", [])}
            assert logged == {MENDED + fault for fault in faults}, (version, reply)
            if number + 1 in served:
                assert (served[number + 1] is served[number]) == (not faults), (version, reply)


@pytest.mark.parametrize("version", ["--http1.1", "--http2"])
def test_a_reply_with_two_readings_is_a_failure_that_the_log_explains(fetch, version):
    replies = [
        written(b"HTTP/1.1 200 OK", field, framing, end)
        for framing in AMBIGUOUS
        for field, end in ((b"X-A: b", b"\r\n"), (b"X-A: b\r\n c", b"\n"))
    ]
    through, events, served = fetch(replies, version)
    for reply, (_, status, _, body), logged in zip(replies, through, events, strict=True):
        assert status == 502 and "malformed" in json.loads(body)["reason"], reply
        assert "malformed" in logged[-1]["error"]
    assert len(set(served.values())) == len(replies)


def test_a_sloppy_chunk_long_after_the_head_is_logged_too(rig, scripted):
    size = 1 << 20
    head = b"HTTP/1.1 200 OK\r\n%b\r\n\r\n%x\r\n" % (CHUNKS, size)
    server = scripted(lambda wire: (wire.head(), wire.send(head + bytes(size) + b"\r\n0 \r\n\r\n")))
    gateway = rig(f"GET {server.url} -> allow")
    assert gateway.request("GET", server.url).body == bytes(size)
    assert gateway.event(kind="reply")["altered"] == [MENDED + "a space after a chunk size"]

"""Which control sequences reach the user's terminal."""

import random
import re

import pytest

from sandbox_runner.cli.sequences import Sequences
from support.sandbox import SANDBOX_GATEWAY
from support.window import Window

COPY = b"\x1b]52;c;aGk=\x07"
HOSTILE = {
    "copy": COPY,
    "copy with ST": b"\x1b]52;;aGk=\x1b\\",
    "copy with a zero": b"\x1b]052;c;aGk=\x07",
    "paste": b"\x1b]52;c;?\x07",
    "kitty clipboard": b"\x1b]5522;type=read;dGV4dA==\x1b\\",
    "kitty transfer": b"\x1b]5113;ac=send;id=x\x1b\\",
    "kitty picture from a file": b"\x1b_Ga=T,t=f;L3g=\x1b\\",
    "kitty remote control": b'\x1bP@kitty-cmd{"cmd":"ls"}\x1b\\',
    "iTerm2 file": b"\x1b]1337;File=name=eA==:aGk=\x07",
    "ConEmu program": b"\x1b]9;7;calc\x07",
    "link to a program": b"\x1b]8;;ssh://x\x1b\\",
    "title report": b"\x1b[21t",
    "icon report": b"\x1b[020;0t",
    "font report": b"\x1b]50;?\x07",
    "screen checksum": b"\x1b[1;1;1;1;1;1*y",
    "printer": b"\x1b[5i",
    "DECRQSS": b"\x1bP$q;echo hi\n\x1b\\",
    "XTGETTCAP": b"\x1bP+q6869\x1b\\",
    "key definition": b"\x1bP1;1|17/6869\x1b\\",
    "screen's title": b"\x1bkname\x1b\\",
    "leaving UTF-8": b"\x1b%@",
    "tmux": b"\x1bPtmux;\x1b" + COPY,
    "screen": b"\x1bP" + COPY,
}
HARMLESS = [
    "plain, \u00dd \u271d \U0001f600\r\n\t\x07".encode() + b"\xe9 ",
    b"\x1b[?1049h\x1b[22;0;0t\x1b[38:2::1:2:3m\x1b[2 q\x1b(B\x1b7\x1bM\x1b=\x1b[?2026$p",
    b"\x1b[c\x1b[>c\x1b[6n\x1b[>0q\x1b[?u\x1b[>1u\x1b[18t\x1bP$q q\x1b\\",
    b"\x1b]11;?\x07\x1b]4;1;rgb:ff/00/00\x1b\\\x1b]112\x07\x1b]9;4;1;50\x07",
    "\x1b]0;\u2733 Claude Code\x07\x1b]8;id=1;https://example.com/\x1b\\x\x1b]8;;\x1b\\".encode(),
    b'\x1bP0;0q"1;1;2;2#0;2;0;0;0' + b"~" * 600 + b"-\x1b\\\x1b_Ga=T,f=100,t=d;aGk=\x1b\\",
]


def every_split(data, clipboard=False):
    ways = [[data[:at], data[at:]] for at in range(len(data))] + [[bytes([b]) for b in data]]
    return {b"".join(map(Sequences(clipboard).passed, pieces)) for pieces in ways}


@pytest.mark.parametrize("name", HOSTILE)
def test_a_hostile_sequence_is_taken_out_wherever_it_is_split(name):
    assert every_split(b"a" + HOSTILE[name] + b"z") == {b"az"}


@pytest.mark.parametrize("data", HARMLESS, ids=range(len(HARMLESS)))
def test_what_programs_draw_and_ask_passes_unchanged(data):
    assert every_split(data) == {data}


@pytest.mark.parametrize("start", [b"\x9d", b"\xc2\x9d"])
def test_eight_bit_controls_become_text(start):
    assert every_split(start + b"52;c;aGk=\x07") == {"\ufffd52;c;aGk=\x07".encode()}


def test_the_key_allows_copying_and_never_reading():
    assert every_split(COPY + HOSTILE["paste"], clipboard=True) == {COPY}


def test_a_string_without_end_is_dropped_and_not_kept():
    sequences = Sequences(clipboard=True)
    pieces = [b"\x1b]52;c;", *[b"A" * (1 << 20)] * 18, b"\x07after"]
    assert b"".join(map(sequences.passed, pieces)) == b"after"


def test_no_mix_of_pieces_joins_into_a_hostile_sequence():
    parts = [b"\x1b", b"]", b"[", b"52;c;aGk=", b"\x07", b"\\", b"21", b"t", b"\x18", b"\n", b"\0"]
    parts += [b"\xc2", b"\x9d", b"\x9b", b"P", b"0;", COPY, b"\x1b[21t", b"\x1b[m"]
    harmless = re.compile(r"\x1b(\\|\[[0-9;]*[]\\[Pcam]|\]0;[^\0-\x1f]*(\x07|\x1b\\))")
    chance = random.Random(1)
    for _ in range(3000):
        pieces = chance.choices(parts, k=10)
        shown = b"".join(map(Sequences().passed, pieces))
        assert shown == Sequences().passed(b"".join(pieces))
        rest = harmless.sub("", shown.decode(errors="surrogateescape"))
        assert not re.search("[\x1b\x80-\x9f\udc80-\udc9f]", rest), pieces


@pytest.mark.parametrize("clipboard", [False, True])
def test_a_run_and_an_exec_copy_only_with_the_key(user, clipboard):
    script = r"printf 'A\033]52;c;aGk=\a\033]52;c;?\a\033[21t\033[1mZ' >&2"
    wanted = "A" + COPY.decode() * clipboard + "\x1b[1mZ"
    policy = {"process": {"clipboard": clipboard}}
    with Window(user, *user.command("sh", "-c", f"{script}; read x", policy=policy)) as run:
        run.expect(re.escape(wanted))
        sandbox = user.events()[-1]["sandbox"]
        with Window(user, SANDBOX_GATEWAY, "exec", sandbox, "--", "sh", "-c", script) as joined:
            joined.expect(re.escape(wanted))
        run.type("\r")
        run.expect("closed with hash")
        assert ("tried to set your clipboard" in run.shown) != clipboard

"""Which control sequences of a command's reach the user's terminal. No I/O.

Each ESC that comes out starts a whole sequence from the list below. So no terminal can read the
output differently from us, and taking one sequence out cannot join the pieces of another.
"""

import codecs
import functools
import re

_LONGEST = 16 << 20  # Of a sequence that is held until its end: a picture, or a copy.
_LONGEST_CSI = 256
_TEXT = rb"[^\x00-\x1f\x7f]*"
_BASE64 = rb"[A-Za-z0-9+/=]*"
_ST = rb"\x1b\\"

_COMMANDS = (  # OSC. What the terminal answers to these holds only numbers.
    rb"[012];" + _TEXT,  # The title, which cannot be read back.
    rb"(?:4|1[0-9]|104|11[0-9])(?:;[\w#:/.?;]*)?",  # Colours.
    rb"8;[\w=:.-]*;(?:(?:https?|file|mailto):" + _TEXT + rb")?",  # Links.
    rb"9;(?:4;[0-9;]*|[^\x00-\x20\x7f0-9+-]" + _TEXT + rb")",  # Other numbers start programs.
    rb"777;notify;" + _TEXT,
    rb"133;[A-D](?:;[0-9]+)?",  # Where a prompt starts and ends.
)
_COPY = rb"52;[cpqs0-7]*;" + _BASE64  # With `?` it would read.
_KITTY_KEY = rb"(?:t=d|[a-su-zA-Z]=-?\w+)"  # Any other `t` names a file on the host.
_OTHERS = (
    # CSI, less printing (i), window reports (t) and the screen's checksum (*y).
    rb"\[[0-?]{0,%d}[ -/]{0,2}[@-hj-su-xz-~]" % _LONGEST_CSI,
    rb"\[(?:1[4689]|2[23])(?:;[0-9]){0,2}t",  # Sizes, and the stack of titles.
    rb"[6-9=>DEHMNOcno|}~\\]|[()*+./-][0-~]|#[3-8]|%G",  # Not %@, which would leave UTF-8.
    rb'P\$q(?:[mrs]| q|"[pq])' + _ST,  # DECRQSS echoes a request that it does not know.
    rb'P[0-9;]*q[0-9;"#!$?-~\r\n-]*' + _ST,  # Sixel.
    rb"_G%b(?:,%b)*(?:;%b)?%b" % (_KITTY_KEY, _KITTY_KEY, _BASE64, _ST),
)

_STRING = rb"[]P_^Xk][^\x07\x1b]*"
_START = rb"\[[0-?]{0,%d}[ -/]{0,2}|[ -/]{0,2}" % _LONGEST_CSI
_ANY = rb"%b(?:\x07|%b)?|(?:%b)[0-~]|" % (_STRING, _ST, _START)
_OPEN_STRING = re.compile(rb"\x1b" + _STRING)
_UNFINISHED = re.compile(rb"\x1b(?:%b\x1b?|%b)" % (_STRING, _START))
_C1 = re.compile("[\x80-\x9f\udc80-\udc9f]")  # As characters, and as bytes that belong to none.
_COPIES = re.compile(rb"\x1b\]52;\w*;[A-Za-z0-9+/]")
_NOTICE = "the command tried to set your clipboard; `process.clipboard: true` would allow that"


@functools.cache
def _unwanted(clipboard: bool) -> re.Pattern[bytes]:
    commands = b"|".join((*_COMMANDS, _COPY) if clipboard else _COMMANDS)
    harmless = b"|".join((*_OTHERS, rb"\](?:%b)(?:\x07|%b)" % (commands, _ST)))
    return re.compile(rb"\x1b(?!%b)(?:%b)" % (harmless, _ANY))


class Sequences:
    def __init__(self, clipboard: bool = False) -> None:
        self.clipboard = clipboard
        self.notice = ""  # For the user, once the command has ended.
        self._decoder = codecs.getincrementaldecoder("utf-8")("surrogateescape")
        self._held = bytearray()

    def passed(self, data: bytes) -> bytes:
        """What may be shown now. A sequence or a character that has only begun waits."""
        if not data.isascii() or self._decoder.getstate()[0]:
            data = _C1.sub("\ufffd", self._decoder.decode(data)).encode(errors="surrogateescape")
        data = data.replace(b"\x18", b"\x1b\\")  # CAN ends a string too, and starts a ZMODEM.
        held = self._held
        in_string = len(held) > 2 * _LONGEST_CSI and not held.endswith(b"\x1b")
        held += data
        if in_string and b"\x1b" not in data and b"\x07" not in data:
            if len(held) > _LONGEST:
                held[:] = b"\x1bX"  # A kind of string that never passes.
            return b""
        end = self._whole(held)
        data = bytes(held[:end])
        del held[:end]
        shown = _unwanted(self.clipboard).sub(b"", data)
        if len(shown) < len(data) and not self.clipboard and _COPIES.search(data):
            self.notice = _NOTICE
        return shown

    @staticmethod
    def _whole(data: bytearray) -> int:
        """Where an unfinished sequence starts, or else the end."""
        last = data.rfind(b"\x1b")
        if last < 0 or not _UNFINISHED.fullmatch(data, last):
            return len(data)
        before = data.rfind(b"\x1b", 0, last)
        if last == len(data) - 1 and before >= 0 and _OPEN_STRING.fullmatch(data, before, last):
            return before  # This ESC may be the first half of its end.
        return last

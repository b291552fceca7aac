"""`refs=`: which refs a push may change. Only the commands are read; the pack streams on.

The format is that of gitprotocol-pack(5), "Reference Update Request and Packfile Transfer".
"""

import re
from fnmatch import fnmatchcase
from urllib.parse import unquote

from sandbox_gateway.http.messages import Refusal, Request
from sandbox_gateway.inspect.document import quote
from sandbox_gateway.inspect.off_loop import by_size
from sandbox_gateway.proxy.inspection import Body
from sandbox_policy.rules import Rule

_OBJECT = rb"(?:[0-9a-f]{40}|[0-9a-f]{64})"
_COMMAND = re.compile(rb"%s %s (refs/[^\x00-\x20\x7f]{1,1000})" % (_OBJECT, _OBJECT))
_SHALLOW = re.compile(rb"shallow %s" % _OBJECT)
# Beyond git-check-ref-format(1), `%` starts the options of a Gerrit push.
_BAD_NAME = re.compile(r"\.\.|//|/\.|@\{|[\\~^:?*\[%]")
_MAX_COMMANDS = 10_000
# The ones that matter here. Each is found as the start of a longer word too, such as `-v2`.
_CAPABILITIES = (b"push-options", b"report-status", b"side-band-64k")


async def check(rule: Rule, request: Request, body: Body, limit: int) -> None:
    if request.method in ("GET", "HEAD") and request.length == 0:
        return
    if request.method == "POST" and request.path.endswith("/git-upload-pack"):
        if "receive-pack" not in unquote(f"{request.path}?{request.query}").lower():
            return
    if request.method != "POST" or not request.path.endswith("/git-receive-pack"):
        raise Refusal("a rule with refs= passes only git's fetches and pushes")
    if request.header(b"content-encoding"):
        raise Refusal("a compressed push cannot be checked against refs=")
    refs, capabilities = await _commands(body)
    await by_size(sum(map(len, refs)), _check_refs, rule, refs, capabilities)


def _check_refs(rule: Rule, refs: list[bytes], capabilities: set[bytes]) -> None:
    if b"push-options" in capabilities:  # A forge can be told to merge the branch that way.
        raise _rejection(refs, capabilities, "push options are not open under refs=")
    patterns = [ref if ref.startswith("refs/") else f"refs/heads/{ref}" for ref in rule.refs]
    for ref in refs:
        name = ref.decode(errors="replace")
        if _BAD_NAME.search(name) or not any(fnmatchcase(name, glob) for glob in patterns):
            reason = f"a push to {quote(name)} is outside refs={','.join(rule.refs)}"
            raise _rejection(refs, capabilities, reason)


async def _commands(body: Body) -> tuple[list[bytes], set[bytes]]:
    refs: list[bytes] = []
    capabilities: set[bytes] = set()
    buffer = bytearray()

    async def take(size: int) -> bytes:
        while len(buffer) < size:
            if not (piece := await body.more()):
                raise Refusal("the push ends before its list of refs does")
            buffer.extend(piece)
        taken = bytes(buffer[:size])
        del buffer[:size]
        return taken

    for _ in range(_MAX_COMMANDS):
        if (size := await take(4)) == b"0000":
            return refs, capabilities
        if not re.fullmatch(rb"[0-9a-f]{4}", size) or int(size, 16) <= 4:
            raise Refusal("the body is not a git push")
        line, _nul, offered = (await take(int(size, 16) - 4)).removesuffix(b"\n").partition(b"\0")
        capabilities.update(word for word in _CAPABILITIES if word in offered)
        if command := _COMMAND.fullmatch(line):
            refs.append(command[1])
        elif not _SHALLOW.fullmatch(line):
            raise Refusal("the push is signed or malformed, so its refs cannot be checked")
    raise Refusal(f"the push names over {_MAX_COMMANDS} refs")


def _rejection(refs: list[bytes], capabilities: set[bytes], reason: str) -> Refusal:
    """git hides the body of a 403, but prints a status report beside each ref."""
    if b"report-status" not in capabilities:
        return Refusal(reason)
    note = f"sandbox-gateway: {reason}".encode()
    lines = [b"unpack ok\n", *(b"ng %s %s\n" % (ref, note) for ref in refs)]
    report = b"".join(map(_packet, lines)) + b"0000"
    if b"side-band-64k" in capabilities:
        pieces = (report[at : at + 65000] for at in range(0, len(report), 65000))
        report = b"".join(_packet(b"\x01" + piece) for piece in pieces) + b"0000"
    kind = (b"content-type", b"application/x-git-receive-pack-result")
    return Refusal(reason, 200, body=report, headers=[kind])


def _packet(payload: bytes) -> bytes:
    return b"%04x%s" % (len(payload) + 4, payload)

"""`tools=`: which tools of an MCP server may be called, over its Streamable HTTP transport."""

import json
import re
from fnmatch import fnmatchcase
from typing import Any, TypeGuard

from sandbox_gateway.http.messages import Refusal, Request
from sandbox_gateway.inspect.document import (
    fields,
    parse,
    quote,
    read_plain,
    require_json_type,
    weight,
)
from sandbox_gateway.inspect.mcp_arguments import fault
from sandbox_gateway.inspect.off_loop import by_size
from sandbox_gateway.proxy.inspection import Body
from sandbox_policy.rules import Rule

# What a session needs besides its calls. Reading a resource or a prompt is not a listed tool.
_HOUSEKEEPING = re.compile(
    r"initialize|ping|server/discover|logging/setLevel|subscriptions/listen|notifications/[\w/]+"
    r"|(tools|prompts|resources|resources/templates)/list|tasks/(get|list|result|update|cancel)"
)
_NAME = re.compile(r"[\w./:-]+", re.ASCII)
# JSON-RPC and MCP keep -32768 to -32000 for themselves, and SDKs read -32001 as a timeout.
_REFUSED = -31403
_Routing = dict[bytes, bytes | None]


async def check(rule: Rule, request: Request, body: Body, limit: int) -> None:
    data = await read_plain(request, body, limit)
    if not data and request.method in ("GET", "HEAD", "DELETE"):  # Listens, or ends the session.
        return
    require_json_type(request)
    routing = {name: request.header(name) for name in (b"mcp-method", b"mcp-name")}
    await by_size(weight(data), _check_body, rule, routing, data)


def _check_body(rule: Rule, routing: _Routing, data: bytes) -> None:
    document = parse(data)
    for message in document if isinstance(document, list) else [document]:
        if not isinstance(message, dict):
            raise Refusal("the body is not a JSON-RPC message")
        _check_message(rule, routing, message)


def _check_message(rule: Rule, routing: _Routing, sent: dict[str, Any]) -> None:
    message = fields(sent)
    method = message.get("method")
    _agree(routing, b"mcp-method", method)
    if "method" not in message and ("result" in message or "error" in message):
        return  # An answer to the server's own request.
    if method != "tools/call":
        if not (isinstance(method, str) and _HOUSEKEEPING.fullmatch(method)):
            raise _refusal(message, f"the MCP method {quote(method)} is not open under tools=")
        return
    params = message.get("params")
    name = fields(params).get("name") if isinstance(params, dict) else None
    _agree(routing, b"mcp-name", name)
    if not _is_name(name):
        raise _refusal(message, f"{quote(name)} is not the name of an MCP tool")
    if not is_allowed(rule, name):
        allowed = ",".join(rule.tools)
        raise _refusal(message, f"the MCP tool {quote(name)} is not in tools={allowed}")
    if rule.args and (reason := fault(rule, name, sent)):
        raise _refusal(message, reason)


def _is_name(name: object) -> TypeGuard[str]:
    return isinstance(name, str) and bool(_NAME.fullmatch(name)) and ".." not in name


def is_allowed(rule: Rule, name: object) -> bool:
    return _is_name(name) and any(fnmatchcase(name, pattern) for pattern in rule.tools)


def _agree(routing: _Routing, header: bytes, value: object) -> None:
    """A server may route by these headers and never compare them with the body."""
    sent = routing[header]
    if sent is not None and sent.decode("latin-1") != value:
        raise Refusal(f"the {header.decode()} header differs from the body")


def _refusal(message: dict[str, Any], reason: str) -> Refusal:
    call = message.get("id")
    error = {"code": _REFUSED, "message": f"sandbox-gateway: {reason}. Retrying cannot help."}
    reply = {"jsonrpc": "2.0", "id": call if isinstance(call, int | str) else None, "error": error}
    return Refusal(reason, body=json.dumps(reply).encode())

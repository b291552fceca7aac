"""Restates a call to Bedrock's Converse as one to Anthropic's Messages, only to be judged."""

import re
from typing import Any

from sandbox_gateway.http.messages import Refusal
from sandbox_gateway.inspect.document import fields, fold, quote

# Under each parent, what belongs to the caller or records what has happened. Keys are folded.
_INERT = {("tooluse", "input"), ("content", "json"), ("content", "citationscontent")}
_INERT |= {("", "requestmetadata"), ("structure", "jsonschema")}
# Each family of models has its own name for the reply's length, and for the number of replies.
_LIMIT = re.compile(r"max.*(tokens?|len|length|count|sample)|num(generations|results)|npredict")
_MAX_DEPTH = 64


def as_messages(document: dict[str, Any]) -> dict[str, Any]:
    top = fields(document)
    if top.get("projectidentifier") is not None:
        raise Refusal("the body's 'projectIdentifier' field would choose another account")
    limit = _object(top.pop("inferenceconfig", None)).get("maxtokens")
    if limit is not None and document.get("inferenceConfig", {}).get("maxTokens") is None:
        raise Refusal("the limit on the reply must be spelled inferenceConfig.maxTokens")
    extra = _object(top.pop("additionalmodelrequestfields", None))  # These reach the model.
    _refuse_limits(extra, 0)
    tools = _listed(extra.pop("tools", None))
    tools += [_tool(tool) for tool in _listed(_object(top.pop("toolconfig", None)).get("tools"))]
    if top.pop("promptvariables", None):
        top["fileid"] = "promptVariables"  # They fill in a stored prompt.
    return {**extra, "max_tokens": limit, "tools": tools, "converse": _restated(top, "", 0)}


def with_limit(document: dict[str, Any], limit: int) -> None:
    settings = document.get("inferenceConfig")
    document["inferenceConfig"] = {**(settings or {}), "maxTokens": limit}


def _tool(tool: object) -> dict[str, Any]:
    entry = _object(tool)
    if entry.keys() <= {"toolspec", "cachepoint"}:
        return {"name": "the caller's"}
    return {"type": f"system tool {_object(entry.get('systemtool')).get('name')}"}


def _restated(value: Any, parent: str, depth: int) -> Any:
    """All that is not known to be inert stays, so that a URL is found wherever it stands."""
    _check_depth(depth)
    if isinstance(value, list):
        return [_restated(item, parent, depth + 1) for item in value]
    if not isinstance(value, dict):
        return value
    entry = fields(value)
    if parent in ("image", "document", "video", "audio"):
        if (data := _object(entry.get("source")).get("bytes")) is not None:
            entry |= {"mediatype": f"{parent}/*", "data": data}
    kept = ((key, item) for key, item in entry.items() if (parent, key) not in _INERT)
    return {key: _restated(item, key, depth + 1) for key, item in kept}


def _refuse_limits(value: Any, depth: int) -> None:
    _check_depth(depth)
    for key, item in value.items() if isinstance(value, dict) else ():
        if _LIMIT.fullmatch(fold(key)):
            raise Refusal(
                f"{quote(key)} in additionalModelRequestFields could outgrow the budget;"
                " use inferenceConfig.maxTokens"
            )
        if "schema" not in fold(key):
            _refuse_limits(item, depth + 1)


def _check_depth(depth: int) -> None:
    if depth > _MAX_DEPTH:
        raise Refusal("the body's JSON is nested too deeply to be checked")


def _object(value: object) -> dict[str, Any]:
    if not isinstance(value, dict | None):
        raise Refusal(f"the body has {quote(value)} where Converse takes an object")
    return fields(value or {})


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list) else [] if value is None else [value]

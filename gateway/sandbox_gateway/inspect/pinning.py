"""Checks the body of a call against a backend's `models` and `allow`. No I/O."""

import json
import re
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from sandbox_gateway.http.messages import Refusal
from sandbox_gateway.inspect.cost import Bulk, Cost, Stored, bulk_of
from sandbox_gateway.inspect.document import fields, fold, parse, quote
from sandbox_gateway.inspect.features import Findings
from sandbox_gateway.link.events import Event
from sandbox_policy.sealed import Backend

# A glob must not match a name that a router reads as a list or a path.
_PLAIN_MODEL = re.compile(r"(?!.*\.\.)[\w.:/@+\[\]-]{1,256}", re.ASCII)
_GEMINI_MODEL = re.compile(r"/(models|tunedModels)/([^/:]+):\w+$")


class Picked(str):
    """Stands in place of a cloud's path: the name of the model that the path picks."""


class Reading(NamedTuple):
    """All that is kept of a body: parsed, it can be many times its size, and a call may wait."""

    model: str | None = None
    cost: Cost | None = None
    hides_usage: bool = False
    runs_on: bool = False  # The provider goes on after its reply.


def read(
    backends: Sequence[Backend],
    endpoint: str | None,
    path: str,
    data: bytes,
    own: Mapping[str, Stored],
) -> Reading:
    return judge(backends, endpoint, path, parse(data), bulk_of(data), own)


def judge(
    backends: Sequence[Backend],
    endpoint: str | None,
    path: str,
    document: object,
    bulk: Bulk,
    own: Mapping[str, Stored],
) -> Reading:
    api = backends[0].api
    if not isinstance(document, dict):
        raise Refusal("the body is not a JSON object")
    if isinstance(path, Picked) and api == "openai":  # Azure ignores the body's.
        document = {**document, "model": str(path)}
    found = Findings(api, document, own)
    main = document.get("model")
    if isinstance(path, Picked):
        main = str(path)
    elif api == "gemini" and (match := _GEMINI_MODEL.search(path)):
        main = f"{match[1]}/{match[2]}"
    if main is not None:
        found.models.insert(0, main)
    elif endpoint is not None:
        raise Refusal("the body names no model, so the backend would choose one")
    names = [_checked_model(backends, model) for model in found.models]
    for backend in backends:
        for feature, where in found.features.items():
            if feature not in backend.allow:
                event: Event = {"rule": "inference.backends.allow", "hint": f"allow: [{feature}]"}
                if names:
                    event["model"] = names[0]
                raise Refusal(
                    f"the request asks the provider for {feature} ({where}), which is not in"
                    f" {_whose(backends, backend)} `allow`",
                    event=event,
                )
    is_charged = main is not None and endpoint != "count"
    return Reading(
        names[0] if names else None,
        Cost(endpoint, bulk, document, found.load) if is_charged else None,
        endpoint == "chat" and _ask_for_usage(document),
        bool(fields(document).get("background")),
    )


def rewrite(data: bytes, fitted: Cost | None, hides_usage: bool) -> bytes:
    document = parse(data)
    if fitted:
        fitted.write(document)
    if hides_usage:
        _ask_for_usage(document)
    try:
        return json.dumps(document, separators=(",", ":"), allow_nan=False).encode()
    except ValueError:
        raise Refusal("the body has a number out of range") from None


def _checked_model(backends: Sequence[Backend], model: object) -> str:
    if not isinstance(model, str):
        raise Refusal(f"the model is {quote(model)}, not a name")
    prefix = "models/" if backends[0].api == "gemini" else ""
    name = model.removeprefix(prefix)
    is_plain = _PLAIN_MODEL.fullmatch(name)
    for backend in backends:
        globs = [glob.removeprefix(prefix) for glob in backend.models]
        if name in globs or is_plain and any(fnmatchcase(name, glob) for glob in globs):
            continue
        event: Event = {"rule": "inference.backends.models", "model": name[:256]}
        if is_plain:
            event["hint"] = f"models: [{json.dumps(name)}]"
        raise Refusal(
            f"the model {quote(name)} is not in {_whose(backends, backend)} `models`"
            f" ({', '.join(backend.models)})",
            event=event,
        )
    return name[:256]


def _whose(backends: Sequence[Backend], backend: Backend) -> str:
    return "the backend's" if backend is backends[0] else "the ceiling's"


def _ask_for_usage(document: dict[str, Any]) -> bool:
    """A chat stream reports its usage only on request. Returns whether the document changed."""
    options = document.get("stream_options")  # A server may ignore any other spelling.
    options = options if isinstance(options, dict) else {}
    if not fields(document).get("stream") or options.get("include_usage") is True:
        return False
    for key in [key for key in document if fold(key) == "streamoptions"]:
        del document[key]
    kept = {key: value for key, value in options.items() if fold(key) != "includeusage"}
    document["stream_options"] = {**kept, "include_usage": True}
    return True

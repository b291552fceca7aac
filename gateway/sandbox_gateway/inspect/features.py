"""Finds every model and provider-side feature that a request to a backend names.

The walk covers the whole document, not a list of known places, since tools and URLs turn up
inside messages, tool results and each other. It skips only data that belongs to the caller,
such as tool schemas and arguments, where `url` and `model` are ordinary names. Keys are folded.
"""

import re
from collections.abc import Container
from typing import Any

from sandbox_gateway.http.messages import Refusal
from sandbox_gateway.inspect.document import fields, quote
from sandbox_policy.sealed import Api

_CALLERS_DATA: dict[Api, set[str]] = {
    "anthropic": {
        "inputschema",
        "outputschema",
        "inputexamples",
        "schema",
        "metadata",
        "citations",
    },
    "openai": {"parameters", "inputschema", "outputschema", "schema", "jsonschema", "guidedjson"}
    | {"structuredoutputs", "arguments", "metadata", "clientmetadata", "logitbias", "annotations"},
    "gemini": {"parameters", "parametersjsonschema", "responseschema", "responsejsonschema"}
    | {"schema", "args", "response", "labels", "partmetadata"},
}

# By an object's type: keys that record what already happened, which the provider does not act on.
_RECORDS: dict[Api, dict[str, tuple[str, ...]]] = {
    "anthropic": {
        "tool_use": ("input",),
        "server_tool_use": ("input",),
        "mcp_tool_use": ("input",),
        "web_search_result": ("url",),
        "web_fetch_result": ("url",),
        "browser_state": ("tabs", "statechanges"),
    },
    "openai": {
        "web_search_call": ("action", "results"),
        "local_shell_call": ("action",),
        "code_interpreter_call": ("outputs", "containerid"),
        "file_search_call": ("results",),
    },
    "gemini": {},
}

# A tool's type -> its feature, or "" if the client runs it. Any other type is `other-tools`.
_TOOL_TYPES: dict[Api, dict[str, str]] = {
    "anthropic": {
        r"custom|(bash|text_editor|memory|computer(_toolset)?|browser_toolset|wait)_\d+": "",
        r"web_search_\d+": "web-search",
        r"web_fetch_\d+": "web-fetch",
        r"mcp_toolset": "mcp",
        r"code_execution_\d+": "code-execution",
        r"tool_search_tool_\w+": "tool-search",
        r"advisor_\d+": "advisor",
    },
    "openai": {
        r"function|custom|namespace|local_shell|apply_patch|computer(_use(_preview)?)?": "",
        r"web_search\w*": "web-search",
        r"mcp": "mcp",
        r"code_interpreter|shell|programmatic_tool_calling": "code-execution",
        r"file_search": "file-search",
        r"image_generation": "image-generation",
        r"tool_search": "tool-search",
    },
}
_GEMINI_TOOLS = {
    "functiondeclarations": "",
    "computeruse": "",
    "googlesearch": "web-search",
    "googlesearchretrieval": "web-search",
    "googlemaps": "web-search",
    "urlcontext": "web-fetch",
    "mcpservers": "mcp",
    "codeexecution": "code-execution",
    "filesearch": "file-search",
}

# Keys that ask for a feature wherever they are set.
_COMMON = {"mcpservers": "mcp", "websearchoptions": "web-search", "plugins": "other-tools"}
_KEYS: dict[Api, dict[str, str]] = {
    "anthropic": {
        **_COMMON,
        "container": "code-execution",
        "skills": "code-execution",
        "fileid": "stored-data",
        "thread": "stored-data",
        "inferencegeo": "region",
    },
    "openai": {
        **_COMMON,
        "searchparameters": "web-search",
        "enablesearch": "web-search",
        "datasources": "other-tools",
        "multiagent": "other-tools",
        "backgroundoptions": "background",
        "conversation": "stored-data",
        "storagerouting": "stored-data",
        "fileid": "stored-data",
        "fileids": "stored-data",
        "containerid": "stored-data",
        "skillid": "stored-data",
    },
    "gemini": {
        "mcpservers": "mcp",
        "cachedcontent": "stored-data",  # A cache can have tools.
        "previousinteractionid": "stored-data",
        "agent": "other-tools",
        "environment": "other-tools",
    },
}

# With these, a router or compatible server takes its key, account or upstream from the body.
_REROUTING = frozenset(
    {"apikey", "apibase", "baseurl", "extraheaders", "extrabody", "headers", "userconfig"}
    | {"modellist", "customllmprovider", "kvtransferparams", "billingpolicy", "preset"}
)
_SEARCHING_MODEL = re.compile(r"-search(-|$)|:online", re.I)
_GEMINI_FILE = re.compile(r"https://generativelanguage\.googleapis\.com/v1\w*/files/[a-z0-9-]+")
_MAX_DEPTH = 64


class Findings:
    """`models` that the document names, and for each of its `features`, where it was first seen.

    `own` has the ids of this sandbox's earlier replies, which it may refer to freely.
    """

    def __init__(self, api: Api, document: dict[str, Any], own: Container[str] = ()) -> None:
        self.models: list[object] = []
        self.features: dict[str, str] = {}
        self.images: list[int] = []  # The size of each that is sent inline.
        self._api, self._own = api, own
        top = fields(document)
        if rerouting := sorted(key for key in _REROUTING & top.keys() if top[key] is not None):
            raise Refusal(
                f"the body's {rerouting[0]!r} field would choose another key, account or upstream"
            )
        self._top(top)
        self._object(top, "", 0)

    def _top(self, top: dict[str, Any]) -> None:
        for key in ("models", "fallbacks", "contextwindowfallbacks"):
            for entry in _items(top.get(key)):
                if key == "fallbacks" and entry == "default" and self._api == "anthropic":
                    self._need("fallbacks", "fallbacks: default")
                elif not isinstance(entry, dict) or "model" not in fields(entry):
                    self.models.append(entry)
        if self._api != "openai":
            return
        if top.get("background") not in (None, False):
            self._need("background", "background")
        if isinstance(top.get("prompt"), dict):  # A stored prompt brings its own tools and model.
            self._need("stored-data", "prompt")
            for variables in _items(fields(top["prompt"]).get("variables")):
                if isinstance(variables, dict):  # Named by the caller, so no name is skipped.
                    self._value(list(variables.values()), "variables", 1)
        self._refer(top.get("previousresponseid"), "previous_response_id")
        for item in _items(top.get("input")):
            if isinstance(item, dict):
                entry = fields(item)
                if entry.get("type") in (None, "item_reference") and "role" not in entry:
                    self._refer(entry.get("id"), "item_reference")

    def _refer(self, stored_id: object, where: str) -> None:
        if stored_id is not None and not (isinstance(stored_id, str) and stored_id in self._own):
            self._need("stored-data", f"{where} from outside this sandbox")

    def _need(self, feature: str, where: str) -> None:
        if feature:
            self.features.setdefault(feature, where)

    def _value(self, value: Any, key: str, depth: int) -> None:
        if depth > _MAX_DEPTH:
            raise Refusal("the body's JSON is nested too deeply to be checked")
        if isinstance(value, dict):
            entry = fields(value)
            if key in ("tools", "definition"):
                self._tool(entry)
            self._object(entry, key, depth)
        elif isinstance(value, list):
            for item in value:
                self._value(item, key, depth + 1)
        elif isinstance(value, str):
            if key.endswith(("url", "uri", "urls", "uris")):
                self._url(value, key)
            elif key == "tools":
                self._need("other-tools", f"tool {quote(value)}")

    def _object(self, entry: dict[str, Any], parent: str, depth: int) -> None:
        kind = entry.get("type")
        # As a `source` or an `image_url`, an object is fetched whatever type it claims.
        is_block = parent in ("content", "input") and isinstance(kind, str)
        records = _RECORDS[self._api].get(str(kind), ()) if is_block else ()
        skipped, keys = _CALLERS_DATA[self._api], _KEYS[self._api]
        media, data = entry.get("mediatype") or entry.get("mimetype"), entry.get("data")
        if isinstance(media, str) and media.startswith("image/") and isinstance(data, str):
            if ":" not in data:  # A URL is counted where it is checked.
                self.images.append(len(data))
        for key, value in entry.items():
            if value is None or key in skipped or key in records:
                continue
            if key == "model":
                self.models.append(value)
                if isinstance(value, str) and _SEARCHING_MODEL.search(value):
                    self._need("web-search", f"model {quote(value)}")
            elif key in keys and value != []:
                self._need(keys[key], key)
                if key == "mcpservers":
                    continue  # Their URLs are the feature itself.
            elif key in ("data", "filedata", "image") and self._api == "openai":
                # Compatible servers take a URL wherever they take base64, which has no colon.
                if isinstance(value, str) and ":" in value[:2048]:
                    self._url(value, key)
            self._value(value, key, depth + 1)

    def _url(self, url: str, key: str) -> None:
        if self._api == "gemini" and _GEMINI_FILE.fullmatch(url):
            self._need("stored-data", "an uploaded file")
        elif url.startswith("data:image/"):
            self.images.append(len(url))
        elif not url.startswith("data:"):
            self._need("url-sources", f"a URL in {quote(key)}")

    def _tool(self, tool: dict[str, Any]) -> None:
        if self._api == "gemini":
            for key, value in tool.items():
                if value is not None:
                    self._need(_GEMINI_TOOLS.get(key, "other-tools"), f"tool {quote(key)}")
            return
        kind = tool.get("type")
        # Routers pass Gemini's tools, which have no type, through the other APIs.
        hosted = [key for key in tool if _GEMINI_TOOLS.get(key)]
        if hosted or (kind is None and not {"name", "function"} & tool.keys()):
            self._need("other-tools", f"tool {quote(next(iter(hosted or tool), ''))}")
        if kind is None or self._api == "openai" and _runs_at_client(kind, tool):
            return
        feature = "other-tools"
        for pattern, name in _TOOL_TYPES[self._api].items():
            if isinstance(kind, str) and re.fullmatch(pattern, kind):
                feature = name
        self._need(feature, f"tool {quote(kind)}")
        if feature == "mcp":
            for key in ("serverurl", "headers"):  # The feature itself, not a URL source.
                tool.pop(key, None)


def _runs_at_client(kind: object, tool: dict[str, Any]) -> bool:
    if kind == "shell":
        place = tool.get("environment")
        return place is None or isinstance(place, dict) and fields(place).get("type") == "local"
    return kind in ("tool_search", "video_read") and tool.get("execution") == "client"


def _items(value: Any) -> list[Any]:
    """Some servers take a lone value in place of a list."""
    return value if isinstance(value, list) else [] if value is None else [value]

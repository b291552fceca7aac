"""Finds every model and provider-side feature that a request to a backend names.

The walk covers the whole document, not a list of known places, since tools and URLs turn up
inside messages, tool results and each other. It skips only data that belongs to the caller,
such as tool schemas and arguments, where `url` and `model` are ordinary names. Keys are folded.
"""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from sandbox_gateway.http.messages import Refusal
from sandbox_gateway.inspect.cost import LONGEST_INPUT, TOOL_PROMPT, Load, Stored
from sandbox_gateway.inspect.document import fields, fold, quote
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
        "automode": "other-tools",  # With these two, the provider picks the model.
        "modelselectionconfig": "other-tools",
        "prompttemplatename": "stored-data",
        "responsetemplatename": "stored-data",
    },
}

_LOADING = ("stored-data", "url-sources")  # These make the provider load input.
_INERT = ("background", "region")  # Any other feature runs a model again.
# Tokens that stand for an earlier turn. Only whoever had that turn holds one.
_RESUMING = {("resumption", "token"), ("", "continuationtoken")}
_RESUMING.add(("generationconfig", "continuationtoken"))
_IMAGE_TYPES = ("image", "image_url", "input_image", "computer_screenshot")
# Items that the provider loads by their id, whatever else they carry.
_LOADED_BY_ID = {"item_reference", "reasoning", "compaction", "image_generation_call"}
_LOADED_BY_ID |= {"file_search_call", "code_interpreter_call", "mcp_call", "mcp_list_tools"}
_LOADED_BY_ID.add("mcp_approval_request")

# With these, a router or compatible server takes its key, account or upstream from the body.
_REROUTING = frozenset(
    {"apikey", "apibase", "baseurl", "extraheaders", "extrabody", "headers", "userconfig"}
    | {"modellist", "customllmprovider", "kvtransferparams", "billingpolicy", "preset"}
)
_SEARCHING_MODEL = re.compile(r"-search(-|$)|:online", re.I)
_GEMINI_FILE = re.compile(r"https://generativelanguage\.googleapis\.com/v1\w*/files/[a-z0-9-]+")
_TOOL_UPDATE = {"add", "remove", "replace"}
_MAX_DEPTH = 64
# Most objects of a conversation have no keys but these. Each folds to a name of its own that no
# check looks at, unless as the `id` of a sound, so only what is nested in them needs a walk.
_PLAIN_KEYS = {
    key: fold(key)
    for key in ("role", "type", "content", "text", "name", "id", "input", "output", "status")
    + ("tool_use_id", "is_error", "cache_control", "thinking", "signature", "parts")
    + ("tool_calls", "tool_call_id", "function", "call_id")
}
_NESTED = (dict, list)
_NEVER_PLAIN = frozenset({"tools", "definition", "audio", "voice"})  # What stands under these.


class _Found(NamedTuple):
    models: list[object]
    features: dict[str, str]
    load: Load


class Excerpt(NamedTuple):
    """What was found in some items of a list at the top, for which it can stand in a document."""

    as_input: _Found | None  # Of the items of a Responses call, which are looked at first.
    inside: _Found | None
    referred: tuple[tuple[str, Stored | None], ...]  # Each id that was looked up, and the answer.

    def holds(self, own: Mapping[str, Stored]) -> bool:
        return not self.referred or all(own.get(name) == was for name, was in self.referred)

    @property
    def size(self) -> int:
        """No less than the bytes that its findings take, about."""
        return 4 * len(ascii(self)) if any(self) else 0


class Findings:
    """`models` that the document names, and for each of its `features`, where it was first seen.

    `load` is what it costs beyond its text. `own` has the ids of this sandbox's earlier replies,
    which it may refer to freely.
    """

    def __init__(
        self, api: Api, document: dict[str, Any], own: Mapping[str, Stored] | None = None
    ) -> None:
        self.models: list[object] = []
        self.features: dict[str, str] = {}
        self.load = Load()
        self._api, self._own = api, own or {}
        self._referred: dict[str, Stored | None] = {}
        top = fields(document)
        if rerouting := sorted(key for key in _REROUTING & top.keys() if top[key] is not None):
            raise Refusal(
                f"the body's {rerouting[0]!r} field would choose another key, account or upstream"
            )
        self._top(top)
        self._object(top, "", 0)

    def _take(self) -> _Found | None:
        """What was found since the last call, if anything."""
        found = _Found(self.models, self.features, self.load)
        self.models, self.features, self.load = [], {}, Load()
        return None if found == (self.models, self.features, self.load) else found

    def _add(self, found: _Found | None) -> None:
        if found:
            self.models += found.models
            for feature, where in found.features.items():
                self.features.setdefault(feature, where)
            self.load.add(found.load)

    def _top(self, top: dict[str, Any]) -> None:
        for key in ("models", "fallbacks", "contextwindowfallbacks"):
            for entry in _items(top.get(key)):
                self.load.rounds += 1
                if key == "fallbacks" and entry == "default" and self._api == "anthropic":
                    self._need("fallbacks", "fallbacks: default")
                elif not isinstance(entry, dict) or "model" not in fields(entry):
                    self.models.append(entry)
        # A summary is written by a call of its own, and a wrong prediction is charged as output.
        managed = _items(top.get("contextmanagement"))
        edits = managed + [edit for each in managed for edit in _items(_member(each, "edits"))]
        compacts = any(str(_member(edit, "type")).startswith("compact") for edit in edits)
        self.load.rounds += compacts + bool(top.get("compaction")) + bool(top.get("prediction"))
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
        self._input(_items(top.get("input")))

    def _input(self, items: list[Any]) -> None:
        for item in items:
            if isinstance(item, dict):
                self._item(fields(item))
            elif isinstance(item, Excerpt):
                self._add(item.as_input)

    def _item(self, item: dict[str, Any]) -> None:
        """Clients give ids to items of their own making too, so an id alone proves nothing."""
        kind = str(item.get("type") or ("message" if "role" in item else "item_reference"))
        if kind in ("reasoning", "compaction") and item.get("encryptedcontent"):
            return
        carried = {key for key, value in item.items() if value is not None}
        is_bare = carried <= {"id", "type", "status", "role"} and kind != "compaction_trigger"
        if kind in _LOADED_BY_ID or is_bare:
            self._refer(item.get("id"), f"an item of type {quote(kind)}")
        elif kind == "web_search_call":  # A resumed session has these, and not their results.
            self.load.packed = True

    def _refer(self, stored_id: object, where: str) -> None:
        stored = None
        if isinstance(stored_id, str):
            stored = self._referred[stored_id] = self._own.get(stored_id)
        if stored:
            self.load.recalled += stored.tokens
            self.load.hosted |= stored.hosted
        elif stored_id is not None:
            self._need("stored-data", f"{where} from outside this sandbox")

    def _need(self, feature: str, where: str, is_image: bool = False) -> None:
        if not feature:
            return
        self.features.setdefault(feature, where)
        if feature in _LOADING and is_image:
            self.load.images += 1
        elif feature in _LOADING:
            self.load.named = self.load.named or where
            self.load.hosted |= feature == "stored-data"  # It can bring tools.
        elif feature not in _INERT:
            self.load.hosted = True

    def _value(self, value: Any, key: str, depth: int, is_image: bool = False) -> None:
        if depth > _MAX_DEPTH:
            raise Refusal("the body's JSON is nested too deeply to be checked")
        if isinstance(value, dict):
            is_plain = value.keys() <= _PLAIN_KEYS.keys() and key not in _NEVER_PLAIN
            if is_plain and depth < _MAX_DEPTH:
                for name, item in value.items():
                    if isinstance(item, _NESTED) and name not in self._records(value, key):
                        self._value(item, _PLAIN_KEYS[name], depth + 1)
                return
            entry = fields(value)
            if key == "tools" and self._api == "openai" and entry.keys() <= _TOOL_UPDATE:
                self._update(entry, depth)
                return
            if key in ("tools", "definition"):
                self._tool(entry)
            self._object(entry, key, depth, is_image)
        elif isinstance(value, list):
            for item in value:
                self._value(item, key, depth + 1)
        elif isinstance(value, str):
            if key.endswith(("url", "uri", "urls", "uris", "uriprefix")):
                self._url(value, key, is_image)
            elif key == "tools":
                self._need("other-tools", f"tool {quote(value)}")
        elif isinstance(value, Excerpt):
            self._add(value.inside)

    def _records(self, entry: dict[str, Any], parent: str) -> tuple[str, ...]:
        # As a `source` or an `image_url`, an object is fetched whatever type it claims.
        is_block = parent in ("content", "input") and isinstance(entry.get("type"), str)
        return _RECORDS[self._api].get(entry["type"], ()) if is_block else ()

    def _update(self, update: dict[str, Any], depth: int) -> None:
        """The `tools` of a `configuration_update`: each is a tool, or an entry that wraps one."""
        self._value(update.get("remove"), "remove", depth + 1)
        for entry in _items(update.get("add")) + _items(update.get("replace")):
            wraps = isinstance(entry, dict) and fields(entry).keys() <= {"definition", "reference"}
            for tool in entry.values() if wraps else [entry]:
                self._value(tool, "tools", depth + 1)

    def _object(
        self, entry: dict[str, Any], parent: str, depth: int, is_image: bool = False
    ) -> None:
        kind, records = entry.get("type"), self._records(entry, parent)
        skipped, keys = _CALLERS_DATA[self._api], _KEYS[self._api]
        is_image |= parent in ("content", "output") and kind in _IMAGE_TYPES
        self._inline(entry, parent)
        for key, value in entry.items():
            if value is None or key in skipped or key in records:
                continue
            names_image = is_image and key in ("source", "imageurl", "url", "fileid")
            if key in ("model", "modelname"):
                self.models.append(value)
                if isinstance(value, str) and _SEARCHING_MODEL.search(value):
                    self._need("web-search", f"model {quote(value)}")
            elif key in keys and value != []:
                self._need(keys[key], key, names_image)
                if key == "mcpservers":
                    continue  # Their URLs are the feature itself.
            elif key in ("data", "filedata", "image") and self._api == "openai":
                # Compatible servers take a URL wherever they take base64, which has no colon.
                if isinstance(value, str) and ":" in value[:2048]:
                    self._url(value, key)
            elif key == "id" and parent in ("audio", "voice"):
                self._refer(value, parent)
            elif (parent, key) in _RESUMING:
                self.load.packed = True
            elif (parent, key, value) == ("reasoning", "mode", "pro"):  # Several runs in one.
                self.load.hosted = True
            self._value(value, key, depth + 1, names_image)

    def _inline(self, entry: dict[str, Any], parent: str) -> None:
        media, data = entry.get("mediatype") or entry.get("mimetype"), entry.get("data")
        family = media.partition("/")[0] if isinstance(media, str) else None
        if family == "image" and isinstance(data, str):
            if ":" not in data:  # A URL is counted where it is checked.
                self.load.images += 1
                self.load.image_bytes += len(data)
        elif data and family != "text" and (family or parent in ("inlinedata", "inputaudio")):
            self.load.packed = True
        self.load.packed |= isinstance(entry.get("filedata"), str)

    def _url(self, url: str, key: str, is_image: bool = False) -> None:
        if self._api == "gemini" and _GEMINI_FILE.fullmatch(url):
            self._need("stored-data", "an uploaded file")
        elif url.startswith("data:image/"):
            self.load.images += 1
            self.load.image_bytes += len(url)
        elif url.startswith("data:"):
            self.load.packed = True
        else:
            self._need("url-sources", f"a URL in {quote(key)}", is_image)

    def _tool(self, tool: dict[str, Any]) -> None:
        if self._api == "gemini":
            for key, value in tool.items():
                if value is not None:
                    self.load.tool_types.add(key if key in _GEMINI_TOOLS else "")
                    self._need(_GEMINI_TOOLS.get(key, "other-tools"), f"tool {quote(key)}")
            return
        kind = tool.get("type")
        if len(self.load.tool_types) * TOOL_PROMPT < LONGEST_INPUT:
            self.load.tool_types.add(quote(kind))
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


def excerpt(api: Api, key: str, items: list[Any], own: Mapping[str, Stored]) -> Excerpt:
    """`key` names a list at the top of a document, and is folded already."""
    found = Findings(api, {}, own)
    if api == "openai" and key == "input":
        found._input(items)
    as_input = found._take()
    found._value(items, key, 1)
    return Excerpt(as_input, found._take(), tuple(found._referred.items()))


def _runs_at_client(kind: object, tool: dict[str, Any]) -> bool:
    if kind == "shell":
        place = tool.get("environment")
        return place is None or isinstance(place, dict) and fields(place).get("type") == "local"
    return kind in ("tool_search", "video_read") and tool.get("execution") == "client"


def _member(value: Any, key: str) -> Any:
    return fields(value).get(key) if isinstance(value, dict) else None


def _items(value: Any) -> list[Any]:
    """Some servers take a lone value in place of a list."""
    return value if isinstance(value, list) else [] if value is None else [value]

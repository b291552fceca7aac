"""One call to a pinned backend: its checks, its key and its share of the budget."""

import json
import re
from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from sandbox_gateway.http.messages import Refusal, Request
from sandbox_gateway.inspect.budget import Answer, Ledger, reserve
from sandbox_gateway.inspect.cost import Cost
from sandbox_gateway.inspect.document import fields, fold, parse, quote, read_plain
from sandbox_gateway.inspect.features import Findings
from sandbox_gateway.inspect.threads import SMALL, in_thread
from sandbox_gateway.inspect.usage import Meter
from sandbox_gateway.link.events import Event
from sandbox_gateway.proxy.inspection import Body
from sandbox_policy.sealed import Backend, Budget

# Lists of what passes: any other header or parameter might pick a key, an account or an upstream.
_HEADERS = re.compile(
    rb"accept|content-type|user-agent|idempotency-key|anthropic-(version|beta)|openai-beta"
    rb"|x-stainless-[a-z-]+|x-goog-(api-client|upload-[a-z-]+)|x-server-timeout|x-app|originator"
    rb"|version|session[_-]id|x-claude-code-session-id|x-codex-[a-z-]+|x-client-request-id"
)
_PARAMETERS = re.compile(
    r"(beta|alt|api-version|client_version|limit|order|purpose|page|page_?(size|token)"
    r"|(after|before)(_id)?|upload_(id|protocol))=[\w.%=-]*",
    re.ASCII | re.IGNORECASE,
)
# A backend's own `routes` have parameters that are not known here, so those lose only the likely.
_OTHER_PARAMETERS = re.compile(
    r"(?![^=]*(key|token|auth|org|project|account|workspace|quota))[\w.\[\]-]+=[^;]*",
    re.ASCII | re.IGNORECASE,
)
# A glob must not match a name that a router reads as a list or a path.
_PLAIN_MODEL = re.compile(r"(?!.*\.\.)[\w.:/@+\[\]-]{1,256}", re.ASCII)
_GEMINI_MODEL = re.compile(r"/(models|tunedModels)/([^/:]+):\w+$")
# Some servers read JSON whatever type it claims; a form starts with its boundary.
_JSON_START = re.compile(rb"[\s\0\xef\xbb\xbf\xfe\xff]*[{\[]")
_OAUTH_TOKEN, _OAUTH_BETA = b"sk-ant-oat", b"oauth-2025-04-20"
_REMEMBERED_IDS = 20_000


class Account(NamedTuple):
    """What one sandbox's calls share."""

    ledger: Ledger
    budget: Budget
    patience: float
    stored_ids: dict[str, None]  # Oldest first.


class Call:
    """`backends` are the sandbox's and then, under a ceiling, the gateway's own."""

    def __init__(
        self, backends: Sequence[Backend], endpoint: str | None, account: Account, limit: int
    ) -> None:
        self._backends, self._api, self._endpoint = backends, backends[0].api, endpoint
        self._account, self._limit = account, limit
        self._cost: Cost | None = None
        self._grant: Answer | None = None
        self._model: str | None = None
        self._bearer = self._hides_usage = self._runs_on = False
        self._status = 0
        self._meter = Meter(self._api, limit)

    async def check(self, request: Request, body: Body) -> None:
        if request.method == "WS":
            raise Refusal("calls over a WebSocket cannot be budgeted; set the client to use HTTP")
        data = await read_plain(request, body, self._limit)
        kind = request.header(b"content-type") or b""
        self._bearer = bool(request.header(b"authorization")) and not request.header(b"x-api-key")
        request.headers[:] = [field for field in request.headers if _HEADERS.fullmatch(field[0])]
        request.query = "&".join(
            pair
            for pair in request.query.split("&")
            if _PARAMETERS.fullmatch(pair)
            or (not self._endpoint and _OTHER_PARAMETERS.fullmatch(pair))
        )
        if self._endpoint == "models":
            if data:
                raise Refusal("a request for the list of models takes no body")
            return
        is_upload = kind.startswith(b"multipart/") or request.path.startswith("/upload/")
        if self._endpoint is None and (not data or is_upload and not _JSON_START.match(data)):
            return  # Nothing to read on one of the backend's own `routes`.
        request.headers[:] = [field for field in request.headers if field[0] != b"content-type"]
        request.headers.append((b"content-type", b"application/json"))
        await in_thread(self._inspect, request.path, data, quick=len(data) <= SMALL)

    def _inspect(self, path: str, data: bytes) -> None:
        # Not kept: it can be many times the body's size, and a call may wait for minutes.
        document = parse(data)
        if not isinstance(document, dict):
            raise Refusal("the body is not a JSON object")
        found = Findings(self._api, document, self._account.stored_ids)
        main = document.get("model")
        if self._api == "gemini" and (match := _GEMINI_MODEL.search(path)):
            main = f"{match[1]}/{match[2]}"
        if main is not None:
            found.models.insert(0, main)
        elif self._endpoint is not None:
            raise Refusal("the body names no model, so the backend would choose one")
        for model in found.models:
            self._check_model(model)
        for backend in self._backends:
            for feature, where in found.features.items():
                if feature not in backend.allow:
                    raise Refusal(
                        f"the request asks the provider for {feature} ({where}), which is not in"
                        f" {self._whose(backend)} `allow`",
                        event={"rule": "inference.backends.allow", "hint": f"allow: [{feature}]"},
                    )
        if main is not None and self._endpoint != "count":
            self._cost = Cost(self._endpoint, data, document, found.images)
        self._hides_usage = self._endpoint == "chat" and _ask_for_usage(document)
        self._runs_on = bool(fields(document).get("background"))

    def _check_model(self, model: object) -> None:
        if not isinstance(model, str):
            raise Refusal(f"the model is {quote(model)}, not a name")
        prefix = "models/" if self._api == "gemini" else ""
        name = model.removeprefix(prefix)
        self._model = self._model or name[:256]
        is_plain = _PLAIN_MODEL.fullmatch(name)
        for backend in self._backends:
            globs = [glob.removeprefix(prefix) for glob in backend.models]
            if name in globs or is_plain and any(fnmatchcase(name, glob) for glob in globs):
                continue
            event: Event = {"rule": "inference.backends.models", "model": name[:256]}
            if is_plain:
                event["hint"] = f"models: [{json.dumps(name)}]"
            raise Refusal(
                f"the model {quote(name)} is not in {self._whose(backend)} `models`"
                f" ({', '.join(backend.models)})",
                event=event,
            )

    def _whose(self, backend: Backend) -> str:
        return "the backend's" if backend is self._backends[0] else "the shared gateway's"

    async def reserve(self, body: Body) -> None:
        account, cost = self._account, self._cost
        least, most = (cost.least, cost.most) if cost else (0, 0)
        self._grant = await reserve(account.ledger, account.budget, least, most, account.patience)
        fitted = cost if cost and cost.fit(self._grant.tokens) else None
        if fitted or self._hides_usage:
            data = await body.whole()
            body.replace(await in_thread(self._rewrite, data, fitted, quick=len(data) <= SMALL))

    def _rewrite(self, data: bytes, fitted: Cost | None) -> bytes:
        document = parse(data)
        if fitted:
            fitted.write(document)
        if self._hides_usage:
            _ask_for_usage(document)
        try:
            return json.dumps(document, separators=(",", ":"), allow_nan=False).encode()
        except ValueError:
            raise Refusal("the body has a number out of range") from None

    def add_key(self, request: Request, secret: bytes) -> None:
        field = b"authorization", b"Bearer " + secret
        if self._api == "gemini":
            field = b"x-goog-api-key", secret
        elif self._api == "anthropic" and secret.startswith(_OAUTH_TOKEN):
            # The client took its placeholder for an API key, so it left out this flag.
            flags = (request.header(b"anthropic-beta") or b"").replace(b" ", b"").split(b",")
            flags = list(dict.fromkeys(filter(None, [*flags, _OAUTH_BETA])))
            request.headers[:] = [f for f in request.headers if f[0] != b"anthropic-beta"]
            request.headers.append((b"anthropic-beta", b",".join(flags)))
        elif self._api == "anthropic" and not self._bearer:
            field = b"x-api-key", secret
        request.headers.append(field)

    def reply_head(self, status: int) -> None:
        self._status = status
        if 300 <= status < 400:
            raise Refusal(
                f"the backend answered with a redirect ({status}), which is never followed;"
                " give its final `url` in the policy",
                violation=False,
                event={"domain": "inference"},
            )

    def reply_data(self, data: bytes) -> None:
        if self._cost:
            self._meter.feed(data)
            self._remember_ids()

    def reply_end(self) -> None:
        self._meter.end()
        self._remember_ids()

    def _remember_ids(self) -> None:
        """At once, since a client may use an id before the stream that brought it has ended."""
        stored = self._account.stored_ids
        while self._meter.ids:
            stored[self._meter.ids.pop()[:256]] = None
            if len(stored) > _REMEMBERED_IDS:
                del stored[next(iter(stored))]

    def close(self, sent: bool) -> Event:
        event: Event = {"model": self._model} if self._model else {}
        if self._grant is None:
            return event
        tokens, exact = self._charge(self._grant.tokens) if sent else (0, True)
        self._account.ledger.settle(self._grant.lease, tokens - self._grant.tokens, sent - 1)
        if sent and self._cost:
            event["tokens"] = tokens
            if not exact:
                event["estimated"] = True
        return event

    def _charge(self, granted: int) -> tuple[int, bool]:
        """The tokens to charge, and whether that is the provider's own figure."""
        meter, cost = self._meter, self._cost
        if cost is None:
            return 0, True
        if meter.tokens is not None and (meter.final or meter.ended):
            return meter.tokens, True
        if self._status >= 300:
            return 0, True
        if meter.ended and not self._runs_on:
            return min(cost.unseen_input + min(meter.size // 4, cost.output), granted), False
        # Usage comes last, and the provider may have gone on to the end unseen.
        seen = meter.tokens or 0
        return max(seen, min((seen or cost.unseen_input) + cost.output, granted)), False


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

"""The headers and parameters that reach a backend.

These are lists of what passes: any other might pick a key, an account or an upstream, or ask the
provider to leave the usage out of its reply.
"""

import re
from collections.abc import Sequence

from sandbox_gateway.http.messages import Request
from sandbox_policy.endpoints import never_passes
from sandbox_policy.sealed import Backend

# What the official SDKs, Claude Code and Codex send.
_HEADERS = re.compile(
    r"accept|content-type|user-agent|cache-control|pragma|idempotency-key|x-client-request-id"
    r"|if-none-match|x-stainless-[a-z-]+|x-server-timeout|x-goog-(api-client|upload-[a-z-]+)"
    r"|anthropic-(version|beta|client-capabilities|dangerous-direct-browser-access)"
    r"|x-app|x-claude-(code|1p)-[a-z-]+"
    r"|openai-beta|originator|version|(session|thread)[_-]id|x-codex-[a-z-]+"
    r"|x-openai-(subagent|memgen-request|internal-codex-responses-lite)"
    r"|x-responsesapi-include-timing-metrics"
    r"|amz-sdk-(invocation-id|request)|x-amz-user-agent|x-amzn-bedrock-accept"
)
_PARAMETERS = re.compile(
    r"(beta|alt|api-version|client_version|limit|order|purpose|page|page_?(size|token)"
    r"|(after|before)(_id)?|upload_(id|protocol))=[\w.%=-]*",
    re.ASCII | re.IGNORECASE,
)
# A backend's own `routes` have parameters that are not known here, so those lose only the likely.
_OTHER_PARAMETERS = re.compile(
    r"(?![^=]*(key|token|auth|org|project|account|workspace|quota|fields))[\w.\[\]-]+=[^;]*",
    re.ASCII | re.IGNORECASE,
)


def trim(request: Request, backends: Sequence[Backend], is_built_in: bool) -> None:
    """Under a ceiling, a header must be listed by both policies."""

    def passes(name: str) -> bool:
        listed = _HEADERS.fullmatch(name) or all(name in each.headers for each in backends)
        return bool(listed) and not never_passes(name)

    request.headers[:] = [field for field in request.headers if passes(field[0].decode("latin-1"))]
    request.query = "&".join(
        pair
        for pair in request.query.split("&")
        if _PARAMETERS.fullmatch(pair) or (not is_built_in and _OTHER_PARAMETERS.fullmatch(pair))
    )

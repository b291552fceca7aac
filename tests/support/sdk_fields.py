"""Every field of the request types that the official SDKs send to a backend's built-in routes."""

import functools
import typing
from typing import get_args, get_origin

import pydantic
from typing_extensions import get_type_hints, is_typeddict


def roots(api):
    if api == "anthropic":
        from anthropic.types import message_count_tokens_params, message_create_params
        from anthropic.types.beta import message_count_tokens_params as beta_count
        from anthropic.types.beta import message_create_params as beta_create

        return [
            message_create_params.MessageCreateParams,
            beta_create.MessageCreateParams,
            message_count_tokens_params.MessageCountTokensParams,
            beta_count.MessageCountTokensParams,
        ]
    if api == "openai":
        from openai.types import EmbeddingCreateParams, beta, chat, responses
        from openai.types.responses import InputTokenCountParams

        return [
            chat.CompletionCreateParams,
            responses.ResponseCreateParams,
            responses.ResponseCompactParams,
            beta.ResponseCreateParams,
            beta.ResponseCompactParams,
            InputTokenCountParams,
            EmbeddingCreateParams,
        ]
    from google.genai import types

    return [
        types.GenerateContentConfig,
        types.Content,
        types.CountTokensConfig,
        types.EmbedContentConfig,
    ]


@functools.cache
def walk(api):
    """The annotation of each field, for each type."""
    pending, seen = roots(api), {}
    while pending:
        kind = pending.pop()
        if get_origin(kind) is typing.Literal:
            continue
        if is_typeddict(kind):
            hints = get_type_hints(kind)
        elif isinstance(kind, type) and issubclass(kind, pydantic.BaseModel):
            hints = {name: field.annotation for name, field in kind.model_fields.items()}
        else:
            pending += [getattr(kind, "__value__", None)] if hasattr(kind, "__value__") else []
            pending += get_args(kind)
            continue
        if kind not in seen:
            seen[kind] = hints
            pending += hints.values()
    return list(seen.values())

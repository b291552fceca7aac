"""`graphql=`: `query` allows any query, and each other word a top-level mutation field."""

import json
import re
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from urllib.parse import parse_qsl

import graphql

from sandbox_gateway.http.messages import Refusal, Request
from sandbox_gateway.inspect.document import fields, parse, quote, read_plain, require_json_type
from sandbox_gateway.inspect.off_loop import by_size
from sandbox_gateway.proxy.inspection import Body
from sandbox_policy.rules import Rule

# For a whole request, however many operations it has.
_MAX_TOKENS = 50_000
_MAX_LENGTH = 1 << 20
_MAX_BATCH = 100
_SLOWER = 16  # The parser is pure Python, so a byte takes it this much longer than one of JSON.
# Parsers differ on whether these end a comment, so they could hide an operation in one.
_LINE_ENDS = re.compile("\r(?!\n)|[\x00\x0b\x0c\x85\u2028\u2029]")


async def check(rule: Rule, request: Request, body: Body, limit: int) -> None:
    data = await read_plain(request, body, limit)
    if request.method == "GET" and not data and ";" not in request.query:
        pairs = parse_qsl(request.query, keep_blank_values=True)
        if len(dict(pairs)) != len(pairs):
            raise Refusal("the URL repeats a parameter, and servers differ on which counts")
        await by_size(_SLOWER * len(request.query), _check_calls, rule, [dict(pairs)])
    elif request.method == "POST" and not request.query:  # Some servers prefer the URL's query.
        require_json_type(request)
        await by_size(_SLOWER * len(data), _check_body, rule, data)
    else:
        raise Refusal("graphql= needs the operation in a POST's body or a GET's URL, not both")


def _check_body(rule: Rule, data: bytes) -> None:
    document = parse(data)
    _check_calls(rule, document if isinstance(document, list) else [document])


def _check_calls(rule: Rule, calls: Sequence[object]) -> None:
    if len(calls) > _MAX_BATCH:
        raise Refusal(f"a batch of over {_MAX_BATCH} GraphQL requests is not checked")
    texts = [_text(call) for call in calls]
    if sum(map(len, texts)) > _MAX_LENGTH:
        raise _too_large(f"{_MAX_LENGTH} characters")
    if any(map(_LINE_ENDS.search, texts)):
        raise Refusal("the GraphQL text has a line end that parsers differ on")
    left = _MAX_TOKENS
    for text in texts:
        try:
            document = graphql.parse(text, no_location=True, max_tokens=left)
        except (graphql.GraphQLError, RecursionError) as error:
            if f"more than {left} tokens" in getattr(error, "message", ""):
                raise _too_large(f"{_MAX_TOKENS} tokens") from None
            raise Refusal("the GraphQL text does not parse, so it cannot be checked") from None
        left -= document.token_count
        _check_document(rule, document)


def _text(call: object) -> str:
    entry = fields(call) if isinstance(call, dict) else {}
    text = entry.pop("query", None)
    others = {key for key, value in entry.items() if value} - {"variables", "operationname"}
    if others == {"extensions"} and not re.search("persisted|\\\\", str(entry["extensions"]), re.I):
        others.clear()
    if others or not isinstance(text, str):
        raise Refusal("graphql= needs the operation's text; a persisted query cannot be checked")
    return text


def _check_document(rule: Rule, document: graphql.DocumentNode) -> None:
    fragments: dict[str, list[graphql.SelectionSetNode]] = {}
    for definition in document.definitions:
        if isinstance(definition, graphql.FragmentDefinitionNode):
            fragments.setdefault(definition.name.value, []).append(definition.selection_set)
    mutations = [word for word in rule.graphql if word != "query"]
    # Every operation is checked, whichever of them `operationName` picks.
    for definition in document.definitions:
        if isinstance(definition, graphql.FragmentDefinitionNode):
            continue
        if not isinstance(definition, graphql.OperationDefinitionNode):
            raise _refusal(rule, "a schema definition")
        if definition.operation is graphql.OperationType.MUTATION:
            for name in _top_fields(definition, fragments):
                if name != "__typename" and not any(fnmatchcase(name, m) for m in mutations):
                    raise _refusal(rule, f"the mutation {quote(name)}")
        elif definition.operation is not graphql.OperationType.QUERY or "query" not in rule.graphql:
            raise _refusal(rule, f"a {definition.operation.value}")


def _top_fields(
    operation: graphql.OperationDefinitionNode, fragments: dict[str, list[graphql.SelectionSetNode]]
) -> Iterator[str]:
    """Real names, not aliases, through any fragments. Each is taken out, as checked for good."""
    pending = [operation.selection_set]
    while pending:
        for selection in pending.pop().selections:
            if isinstance(selection, graphql.FieldNode):
                yield selection.name.value
            elif isinstance(selection, graphql.InlineFragmentNode):
                pending.append(selection.selection_set)
            elif isinstance(selection, graphql.FragmentSpreadNode):
                pending += fragments.pop(selection.name.value, [])


def _too_large(what: str) -> Refusal:
    reason = f"the request's GraphQL has over {what} in all, too many to be checked"
    return Refusal(reason, 413, violation=False)


def _refusal(rule: Rule, what: str) -> Refusal:
    reason = f"{what} is not in graphql={','.join(rule.graphql)}"
    message = f"sandbox-gateway: {reason}. Retrying cannot help."
    body = {"message": message, "errors": [{"message": message}]}
    return Refusal(reason, body=json.dumps(body).encode())

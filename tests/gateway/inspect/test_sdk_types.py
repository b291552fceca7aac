"""Holds the gateway to the installed SDKs: their request fields, items and hosts.

When a new SDK fails a test here, read the field's description. If it sets a limit, names a model,
loads input or runs a model again, teach `features` or `cost` and add a case below. Otherwise add
it to sdk_fields.yaml.
"""

import re
from pathlib import Path
from typing import get_args

import anthropic
import google.genai
import openai
import pytest
import yaml

from sandbox_gateway.inspect.cost import Cost, bulk_of
from sandbox_gateway.inspect.features import Findings
from sandbox_policy.decider import Decider
from sandbox_policy.load.loader import parse_policy
from support.exits import URL, given, parts, said, tool
from support.gateway import policy
from support.sdk_fields import walk

CLASSED = yaml.safe_load(Path(__file__).with_suffix(".yaml").with_stem("sdk_fields").read_text())


def config(**fields):
    return {"generationConfig": fields}


def setting(*names, value="x"):
    return {name: {name: value} for name in names}


# For each field, a request that uses it.
LIMITS = {
    "messages": {
        "max_tokens": {"max_tokens": 9},
        "budget_tokens": {"thinking": {"budget_tokens": 99}},
    },
    "chat": setting("max_tokens", "max_completion_tokens", "n", value=9),
    "responses": setting("max_output_tokens", value=9),
    "generate": {name: config(**{name: 9}) for name in ("max_output_tokens", "candidate_count")},
}
MODELS = {
    "anthropic": setting("model"),
    "openai": setting("model"),
    "gemini": {"model_name": config(routing_config={"manual_mode": {"model_name": "x"}})},
}
ADDS_INPUT = {
    "anthropic": {
        **setting("container", "skills", "mcp_servers", "thread", "fallbacks", "compaction"),
        "file_id": said({"type": "document", "source": {"file_id": "f"}}),
        "url": said({"type": "document", "source": {"url": URL}}),
        "data": said({"source": {"media_type": "application/pdf", "data": "x"}}),
        "tools": tool("web_search_20250305"),
        "edits": {"context_management": {"edits": [{"type": "compact_20260112"}]}},
        "token": {"resumption": {"token": "t"}},
    },
    "openai": {
        **setting("previous_response_id", "conversation", "storage_routing", "prediction"),
        **setting("web_search_options", "multi_agent", "container_id", "skill_id", "file_ids"),
        **{name: given({name: URL}) for name in ("file_url", "image_url", "audio_url", "url")},
        **{name: given({name: "x"}) for name in ("file_id", "file_data")},
        "data": said({"input_audio": {"data": "x"}}),
        "id": {"input": [{"id": "x"}]},
        "prompt": {"prompt": {"id": "p"}},
        "tools": tool("file_search"),
        "context_management": {"context_management": [{"type": "compaction"}]},
        "mode": {"reasoning": {"mode": "pro"}},
    },
    "gemini": {
        **setting("cached_content", "continuation_token", "mcp_servers", "auto_mode"),
        **setting("model_selection_config", "prompt_template_name", "response_template_name"),
        **setting("uri", "url", "gcs_uri", "download_uri", "output_uri_prefix", value=URL),
        "file_uri": parts({"file_data": {"file_uri": URL}}),
        "data": parts({"inline_data": {"mime_type": "video/mp4", "data": "x"}}),
        "tools": {"tools": [{"url_context": {}}]},
    },
}
ROUTES = {"anthropic": ["messages"], "openai": ["chat", "responses"], "gemini": ["generate"]}


def cost(api, route, document):
    found = Cost(route, bulk_of(b""), document, Findings(api, document).load)
    return found.least, found.most


@pytest.mark.parametrize("api", ROUTES)
def test_every_field_of_a_request_is_classed(api):
    classed = {*MODELS[api], *ADDS_INPUT[api], *(n for route in ROUTES[api] for n in LIMITS[route])}
    classed.update(CLASSED["fields"][api].split())
    fields = {name for hints in walk(api) for name in hints}
    assert len(fields) > 150 and fields - classed == set()


@pytest.mark.parametrize("api", ROUTES)
def test_each_classed_field_has_its_effect(api):
    for route in ROUTES[api]:
        for name, document in LIMITS[route].items():
            assert cost(api, route, document) != cost(api, route, {}), name
    for name, document in MODELS[api].items():
        assert Findings(api, document).models == ["x"], name
    for name, document in ADDS_INPUT[api].items():
        assert cost(api, None, document)[1] > cost(api, None, {})[1] + 100_000, name


def test_every_item_with_an_id_is_classed():
    with_id = [hints for hints in walk("openai") if {"id", "type"} <= hints.keys()]
    kinds = {kind for hints in with_id for kind in get_args(hints["type"]) if isinstance(kind, str)}
    loaded = set(CLASSED["items"]["loaded-by-id"].split())
    assert len(kinds) > 30 and kinds - loaded - set(CLASSED["items"]["carried"].split()) == set()
    for kind in kinds | loaded:
        found = Findings("openai", {"input": [{"type": kind, "id": "theirs", "call_id": "c"}]})
        assert ("stored-data" in found.features) == (kind in loaded), kind


def sdk_hosts():
    """Every host that the SDKs' clients name, outside their generated types and their tests."""
    for package in (anthropic, openai, google.genai):
        for file in Path(package.__file__).parent.rglob("*.py"):
            if not {"types", "resources", "tests", "_gaos"} & set(file.parts[-5:]):
                text = re.sub(r"\{[\w.]+\}", "us-east-1", file.read_text())
                yield from re.findall(r"""(?:https://|wss://|f["'`])(\w[\w.-]+\.[a-z]+)\b""", text)
                yield from re.findall(r"`(\w[\w.-]+\.googleapis\.com)`", text)


def test_a_wildcard_opens_no_model_host_that_an_sdk_names():
    domains = ("googleapis.com", "api.aws", "amazonaws.com", "azure.com", "openai.com")
    domains += ("anthropic.com", "claude.com")
    hosts = {host for host in sdk_hosts() if host.endswith(tuple(f".{each}" for each in domains))}
    assert {"claude.googleapis.com", "aiplatform.mtls.googleapis.com"} <= hosts
    assert {"bedrock-mantle.us-east-1.api.aws", "aiplatform.us.rep.googleapis.com"} <= hosts
    decider = Decider(parse_policy(policy([f"ANY *.{each}/ -> allow" for each in domains])))
    others = {*CLASSED["other-hosts"].split(), "bedrock.s3.us-east-1.amazonaws.com"}
    decisions = {host: decider.decide("POST", "https", host, 443, "/") for host in hosts | others}
    assert {host for host, decision in decisions.items() if decision.action == "allow"} == others

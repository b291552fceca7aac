"""No rule opens a model host. Where a peer's policy did, this drafts a backend in its place."""

import re
from importlib.resources import files

from sandbox_policy.canonical import parse_url
from sandbox_policy.endpoints import is_model_host
from sandbox_policy.rules import Rule, covers_host, parse_rule
from sandbox_policy.trie import Trie
from sandbox_tools.authoring import document
from sandbox_tools.authoring.peers.draft import Draft

# A base URL: its API, and the variable in which its provider's own tools look for the key.
_PROVIDERS = {
    "https://api.anthropic.com": ("anthropic", "ANTHROPIC_API_KEY"),
    "https://api.openai.com/v1": ("openai", "OPENAI_API_KEY"),
    "https://generativelanguage.googleapis.com": ("gemini", "GEMINI_API_KEY"),
    "https://ai-gateway.vercel.sh/v1": ("openai", "AI_GATEWAY_API_KEY"),
    "https://api.cerebras.ai/v1": ("openai", "CEREBRAS_API_KEY"),
    "https://api.deepseek.com": ("openai", "DEEPSEEK_API_KEY"),
    "https://api.fireworks.ai/inference/v1": ("openai", "FIREWORKS_API_KEY"),
    "https://api.groq.com/openai/v1": ("openai", "GROQ_API_KEY"),
    "https://api.mistral.ai/v1": ("openai", "MISTRAL_API_KEY"),
    "https://api.moonshot.ai/v1": ("openai", "MOONSHOT_API_KEY"),
    "https://api.together.xyz/v1": ("openai", "TOGETHER_API_KEY"),
    "https://api.x.ai/v1": ("openai", "XAI_API_KEY"),
    "https://openrouter.ai/api/v1": ("openai", "OPENROUTER_API_KEY"),
    "https://router.huggingface.co/v1": ("openai", "HF_TOKEN"),
}
# Hosts that hold all that their backend needs. Vertex takes a project, which no host names.
_CLOUDS = {
    r"bedrock-runtime\.[a-z0-9-]+\.amazonaws\.com": ("bedrock", ""),
    r"[a-z0-9-]+\.openai\.azure\.com": ("azure", "AZURE_OPENAI_API_KEY"),
}
_CALLS = {
    "bedrock": ["/model/x/invoke", "/model/x/converse"],
    "azure": ["/openai/v1/chat/completions", "/openai/deployments/x/chat/completions"],
    "anthropic": ["/v1/messages"],
    "openai": ["/chat/completions", "/responses"],
    "gemini": ["/v1beta/models/gemini-x:generateContent"],
}
# Model hosts that a pattern may cover, and whose backend needs what the source does not say.
_UNDRAFTED = (
    "aiplatform.googleapis.com bedrock-runtime.us-east-1.amazonaws.com name.openai.azure.com"
    " name.services.ai.azure.com api-inference.huggingface.co api.cohere.ai api.cohere.com"
    " api.deepinfra.com api.perplexity.ai api.replicate.com api.together.ai"
    " gateway.ai.cloudflare.com models.github.ai"
).split()
_DECLARE = "no rule opens a model host; declare it under inference.backends"


def draft_backends(draft: Draft, *, strict: bool) -> None:
    """Once all the rules are in `draft`."""
    source = Trie([rule for rule, _ in draft.rules])
    providers = _PROVIDERS | {
        f"https://{rule.host}": kind
        for rule, _ in draft.rules
        for regex, kind in _CLOUDS.items()
        if re.fullmatch(regex, rule.host)
    }
    hosts = {text: parse_url(text).host for text in providers}
    opened = {hosts[t] for t, kind in providers.items() if _draft(draft, source, t, *kind, strict)}
    known = [*hosts.values(), *_UNDRAFTED]
    closed = [host for host in known if host not in opened]
    kept = []
    for rule, note in draft.rules:
        if rule.action == "allow" and is_model_host(rule.host):
            if rule.host not in opened or (rule.scheme, rule.port) != ("https", 443):
                draft.leave(rule.host, _DECLARE)
            continue
        kept.append((rule, note))
        if rule.action == "allow" and "*" in rule.host:
            for host in closed:
                if covers_host(rule.host, host):
                    draft.leave(f"{host}, under {rule.host}", _DECLARE)
    draft.rules[:] = kept


def _draft(draft: Draft, source: Trie, text: str, api: str, variable: str, strict: bool) -> bool:
    url = parse_url(text)

    def allows(method: str, path: str) -> bool:
        return source.decide(method, "https", url.host, 443, path).action == "allow"

    if not any(allows("POST", url.path.rstrip("/") + call) for call in _CALLS[api]):
        return False
    key = {"env": variable} if variable else {"cloud": "aws"}
    backend = {"api": api, "url": text, "key": key, "models": ["*"]}
    if not (allows("POST", "/x") and allows("GET", "/x")):
        if strict:
            return False
        draft.warnings.append(
            f"only some paths of {url.host} were open; its backend opens every model call, token"
            " counts and the list of models. --strict leaves it out"
        )
    elif api == "anthropic":
        backend["routes"], drops = _claude_code(url.host)
        draft.rules += [(rule, "telemetry") for rule in drops]
    draft.add("inference", "backends", backend)
    need = f"Set {variable}" if variable else "Log in to AWS"
    draft.drafted.append(
        f"a backend for {url.host}, with any model. {need} on the host, or remove it"
    )
    draft.leave(
        f"the rest of {url.host}",
        "a backend passes model calls with the host's key; see its `routes` and `allow`",
    )
    return True


def _claude_code(host: str) -> tuple[list[str], list[Rule]]:
    """What its preset passes and drops there, so that the agent does not start on refusals."""
    path = files("sandbox_tools.authoring") / "presets/claude-code.yaml"
    preset = document.read(path.read_text("utf-8"))
    rules = map(parse_rule, preset["network"]["rules"])
    drops = [rule for rule in rules if (rule.host, rule.action) == (host, "drop")]
    return list(map(str, preset["inference"]["backends"][0]["routes"])), drops

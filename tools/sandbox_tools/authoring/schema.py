"""The JSON Schema of a policy file, made from the model that the loader validates with."""

from typing import Any

from pydantic.json_schema import GenerateJsonSchema

from sandbox_policy.apis import FEATURES
from sandbox_policy.load.model import PolicyFile
from sandbox_policy.rules import ACTIONS


class _Untitled(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def schema() -> dict[str, Any]:
    found = PolicyFile.model_json_schema(schema_generator=_Untitled)
    sections = found["$defs"]
    actions = "|".join("".join(f"[{c}{c.upper()}]" for c in action) for action in ACTIONS)
    sections["Network"]["properties"]["rules"]["items"] |= {
        "pattern": rf"^\s*\S+\s+\S.*(->|→)\s*({actions})\s*$",
        "examples": ["GET,HEAD api.example.com/v1 -> allow"],
    }
    features = sorted(frozenset().union(*FEATURES.values()))
    sections["Backend"]["properties"]["allow"]["items"] = {"enum": features}
    return {"$schema": _Untitled.schema_dialect, **found, "title": "sandbox-gateway policy"}

"""A policy being carried over, and the list of what did not make it."""

import re
from typing import Any

from pydantic import BaseModel, ConfigDict

from sandbox_policy.builtin import SYSTEM_PATHS
from sandbox_policy.errors import PolicyError
from sandbox_policy.load.loader import policy_from_dict
from sandbox_policy.rules import Rule, parse_rule
from sandbox_tools.authoring import document
from sandbox_tools.authoring.document import Noted

HOST = re.compile(r"[\w.*-]+|\[[0-9a-fA-F:.]+\]", re.ASCII)


class Section(BaseModel):
    """Part of a peer's file. Keys that no field names are kept, so that they can be reported."""

    model_config = ConfigDict(extra="allow", coerce_numbers_to_str=True)

    def others(self) -> list[str]:
        return list(self.model_extra or ())


class Draft:
    def __init__(self) -> None:
        self.policy = document.blank(
            filesystem={"read": list(SYSTEM_PATHS)}, process={"env": ["LANG", "TERM"]}
        )
        self.left_out: dict[str, None] = {}
        self.warnings: list[str] = []  # Limits of the source that no policy of ours can state.
        self.drafted: list[str] = []  # What the source did not say, and its user must look over.
        self.rules: list[tuple[Rule, str]] = []

    def leave(self, what: str, why: str) -> None:
        self.left_out[f"{what}: {why}"] = None

    def leave_others(self, value: object, prefix: str = "") -> None:
        """List every key, at any depth, that no field names."""
        if isinstance(value, Section):
            for key in value.others():
                self.leave(prefix + key, "no counterpart")
            for name, field in type(value).model_fields.items():
                self.leave_others(getattr(value, name), f"{prefix}{field.alias or name}.")
        elif isinstance(value, dict):
            for key, item in value.items():
                self.leave_others(item, f"{prefix}{key}.")
        elif isinstance(value, list):
            for item in value:
                self.leave_others(item, prefix)

    def add(self, domain: str, key: str, value: Any) -> None:
        """Add a list item, or leave it out if our policies cannot express it."""
        try:
            policy_from_dict(document.blank() | {domain: {key: [value]}})
        except PolicyError as error:
            if key == "absent":  # To leave out a restriction would widen.
                raise
            self.leave(f"{domain}.{key} {value}", error.cause)
        else:
            self.policy[domain].setdefault(key, []).append(value)

    def allow(self, methods: str, host: str, port: int, rest: str, note: str = "") -> None:
        try:
            self.rules.append((_rule(methods, host, port, rest, "allow"), note))
        except PolicyError as error:
            self.leave(f"{methods} {host}{rest}", error.cause)

    def deny(self, methods: str, host: str, port: int, rest: str) -> None:
        try:
            self.rules.append((_rule(methods, host, port, rest, "deny"), ""))
        except PolicyError:
            self.rules.append((_rule("ANY", host, port, "/", "deny"), ""))
            self.leave(f"the deny of {host}{rest}", "no rule can say it, so the host is denied")

    def text(self, source: str) -> str:
        rules = [Noted(str(rule), note) for rule, note in self.rules]
        policy = document.blank()
        document.merge(policy, self.policy)
        document.merge(policy, {"network": {"rules": rules}})
        header = [f"Imported from {source}.", *self.report()]
        return document.write(policy, "\n".join(line.replace("\n", " ") for line in header))

    def report(self) -> list[str]:
        lines = [f"warning: {warning}" for warning in self.warnings]
        lines += [f"drafted: {line}" for line in self.drafted]
        if self.left_out:
            lines += ["Not carried over:", *(f"  {line}" for line in self.left_out)]
        return lines


def _rule(methods: str, host: str, port: int, rest: str, action: str) -> Rule:
    if not HOST.fullmatch(host) or not re.fullmatch(r"[A-Za-z,-]+", methods):
        raise PolicyError(f"no rule can name {methods} {host}", "correct it in the source file")
    # Neither peer names a scheme, so each port gets its usual one.
    scheme = "http" if port == 80 else "https"
    return parse_rule(f"{methods} {scheme}://{host}:{port}{rest} -> {action}")

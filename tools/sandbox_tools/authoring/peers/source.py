"""Reading a peer's file, and telling whose it is."""

from typing import Any

from pydantic import ValidationError

from sandbox_policy.errors import PolicyError
from sandbox_policy.load.document import Document
from sandbox_policy.load.source import read_text
from sandbox_tools.authoring.peers import openshell, profile, srt
from sandbox_tools.authoring.peers.backends import draft_backends
from sandbox_tools.authoring.peers.draft import Draft

_OPENSHELL_KEYS = {"filesystem_policy", "network_policies", "landlock"}


def carry(name: str, *, strict: bool = False) -> Draft:
    """Our counterpart of the file `name`. `strict` leaves out all that would need a warning."""
    draft = _read(name, strict)
    draft_backends(draft, strict=strict)
    return draft


def _read(name: str, strict: bool) -> Draft:
    source = Document(read_text(name), name)
    data = _without_nulls(source.data)
    keys = set(data) if isinstance(data, dict) else set()
    try:
        if keys & _OPENSHELL_KEYS or keys == {"version"}:
            return openshell.carry(openshell.File.model_validate(data), strict=strict)
        if keys >= {"id", "endpoints"}:
            return profile.carry(profile.Profile.model_validate(data), strict=strict)
        if keys & {"network", "filesystem"} and "inference" not in keys:
            return srt.carry(srt.Settings.model_validate(data), strict=strict)
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(step for step in first["loc"] if isinstance(step, str))
        cause = "must be a mapping" if first["type"] == "model_type" else first["msg"].lower()
        raise source.error_at(
            first["loc"], f"{where}: {cause}", "correct it, so that its own sandbox would load it"
        ) from None
    except PolicyError as error:
        raise PolicyError(error.cause, error.fix, name) from None
    raise PolicyError(
        "this is neither sandbox-runtime settings nor an OpenShell policy",
        "name a file such as .srt-settings.json, or one with `network_policies`",
        name,
    )


def _without_nulls(data: Any) -> Any:
    if isinstance(data, dict):
        return {key: _without_nulls(value) for key, value in data.items() if value is not None}
    return list(map(_without_nulls, data)) if isinstance(data, list) else data

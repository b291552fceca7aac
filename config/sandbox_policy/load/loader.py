"""Reading a policy: every fault becomes one `PolicyError` with its file, line and fix."""

import os
from collections.abc import Callable, Mapping
from typing import Any, get_args

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from sandbox_policy.builtin import working_directory
from sandbox_policy.collector import paused_collector
from sandbox_policy.errors import PolicyError
from sandbox_policy.load import model
from sandbox_policy.load.document import Document
from sandbox_policy.load.project import Worktree, resolve_in_project
from sandbox_policy.load.resolve import Place, PlacedError, did_you_mean, resolve
from sandbox_policy.load.source import read_text
from sandbox_policy.sealed import Policy

StrPath = str | os.PathLike[str]
DOMAINS = ("filesystem", "network", "process", "inference")
_SHAPES = {
    "list_type": ("must be a list", "put the items in [brackets], or one on a line after `- `"),
    "model_type": ("must be a mapping", "write `key: value` pairs under it, or {} for none"),
    "string_type": ("must be text", "put quotes around it if it holds `: ` or starts with [ or {"),
    "string_too_short": ("is empty", "fill it in, or remove it"),
    "too_short": ("is empty", "list at least one"),
}
_LISTS_IN_A_CEILING = (("filesystem", "image"), ("filesystem", "home"))
Amendment = Callable[[dict[str, Any]], None]


def load_policy(
    path: StrPath,
    *,
    workdir: StrPath | None = None,
    worktree: Worktree | None = None,
    amend: Amendment | None = None,
) -> Policy:
    """Read and seal a policy file.

    Its relative paths start at `workdir`. By default that is this folder, or the top of the
    policy's `project` if we are in it. `worktree` is the one that we are in, if the caller is sure.
    `amend` may change the file's data before it is checked.
    """
    text = read_text(name := os.fspath(path))
    policy = parse_policy(text, name=name, workdir=workdir, worktree=worktree, amend=amend)
    return policy._replace(source=os.path.abspath(name))


def parse_policy(
    text: str,
    *,
    name: str = "policy",
    workdir: StrPath | None = None,
    worktree: Worktree | None = None,
    amend: Amendment | None = None,
) -> Policy:
    """Seal a policy given as YAML or JSON text. `name` stands for its file in errors."""
    with paused_collector():
        document = Document(text, name)
        return _load(document.data, document, name, workdir, worktree, amend)


def policy_from_dict(data: Mapping[str, Any], *, workdir: StrPath | None = None) -> Policy:
    """Seal a policy given as the data that its file would hold."""
    with paused_collector():
        return _load(dict(data), None, "", workdir, None, None)


def _load(
    data: Any,
    document: Document | None,
    name: str,
    workdir: StrPath | None,
    worktree: Worktree | None,
    amend: Amendment | None,
) -> Policy:
    extended = None
    if isinstance(data, dict) and data.get("extends"):
        from sandbox_policy.load.bases import Extended  # noqa: PLC0415

        extended = Extended(data, document, name)
        data = extended.data
    if amend and isinstance(data, dict):
        amend(data)
    try:
        policy = _seal(data, workdir, worktree)
    except PlacedError as error:
        document, place = extended.origin(error.place) if extended else (document, error.place)
        if document is None:
            raise PolicyError(_describe(error), error.fix) from None
        raise document.error_at(place, _describe(error), error.fix) from None
    return policy._replace(bases=tuple(extended.bases)) if extended else policy


def _seal(data: Any, workdir: StrPath | None, worktree: Worktree | None = None) -> Policy:
    if not isinstance(data, dict):
        raise PlacedError((), "this is not a policy", f"give it the keys {', '.join(DOMAINS)}")
    data = {key: {} if key in DOMAINS and value is None else value for key, value in data.items()}
    try:
        file = model.PolicyFile.model_validate(data)
    except ValidationError as error:
        # A misspelt key is also a missing one, and the spelling is the cause.
        first = min(error.errors(), key=lambda found: found["type"] != "extra_forbidden")
        raise _translate(first) from None
    if file.project and workdir is None:
        return resolve_in_project(file, file.project, worktree)
    return resolve(file, working_directory(workdir))


def _describe(error: PlacedError) -> str:
    keys = ".".join(step for step in error.place if isinstance(step, str))
    return f"{keys}: {error.cause}" if keys else error.cause


def _translate(error: ErrorDetails) -> PlacedError:
    place, kind = error["loc"], error["type"]
    own = error.get("ctx", {}).get("error")
    if isinstance(own, PolicyError):
        return PlacedError(place, own.cause, own.fix)
    if kind == "extra_forbidden":
        return PlacedError(place, "unknown key", did_you_mean(str(place[-1]), _keys(place[:-1])))
    if kind == "missing" and len(place) == 1:
        fix = f"add `{place[0]}: {{}}`, which allows nothing"
        return PlacedError(place, "this domain is missing, and a policy must state all four", fix)
    if kind == "missing":
        return PlacedError(place, "this key is missing", f"add `{place[-1]}:` to this entry")
    if kind == "model_type" and place[-1] == "key":
        return PlacedError(place, "a policy never holds a key itself", "write {env: NAME}")
    if place in _LISTS_IN_A_CEILING and isinstance(error["input"], list):
        fix = "name one; to check this file as a ceiling: `policy check POLICY --ceiling FILE`"
        return PlacedError(place, "only a ceiling can have a list here", fix)
    if kind in _SHAPES:
        return PlacedError(place, f"the value {_SHAPES[kind][0]}", _SHAPES[kind][1])
    wanted = error["msg"].partition(",")[0] if "parsing" in kind else error["msg"]
    wanted = wanted.replace("Input should be", "give").replace(
        "give greater", "give a value greater"
    )
    return PlacedError(place, f"{error['input']!r} is not accepted", wanted)


def _keys(place: Place) -> list[str]:
    """The keys that the section at `place` takes."""
    fields = _fields(model.PolicyFile)
    for step in place:
        if isinstance(step, str):
            fields = _fields(fields[step])
    return list(fields)


def _fields(annotation: Any) -> dict[str, Any]:
    if isinstance(annotation, type) and issubclass(annotation, model.Section):
        annotation.model_rebuild()
        return {str(field.alias): field.annotation for field in annotation.model_fields.values()}
    return next(filter(None, map(_fields, get_args(annotation))), {})

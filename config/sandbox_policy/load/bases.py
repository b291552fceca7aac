"""`extends`: a policy and its bases as one policy's data, with a way back to each line.

Mappings are merged and lists are joined. The policy's own values and items come first, then those
of its last base. So its scalar wins, and its rule is the first to match.
"""

import os
from typing import Any, NamedTuple

from sandbox_policy.errors import PolicyError
from sandbox_policy.load import model
from sandbox_policy.load.document import Document
from sandbox_policy.load.resolve import Place, PlacedError
from sandbox_policy.load.source import read_text

MOST_BASES = 16
# Where two spellings mean the same, both must be merged, and neither replace the other.
_SPELLINGS = {("on-violation",): model.by_domain, ("process", "env"): model.variables}


class _Layer(NamedTuple):
    data: dict[str, Any]
    document: Document | None  # None for a policy that was given as data.


class Extended:
    def __init__(self, data: dict[str, Any], document: Document | None, name: str = "") -> None:
        """The names of bases start at the folder of the file `name`, or else at this one."""
        self.bases: list[str] = []
        self._layers: list[_Layer] = []
        self._seen: set[str] = set()
        file = os.path.abspath(name if os.path.isfile(name) else "policy")
        self._add(_Layer(data, document), file, (os.path.realpath(file),))
        self._layers.reverse()  # Now each comes before all that it extends.
        self.data = _merged([layer.data for layer in self._layers], ())
        del self.data["extends"]

    def origin(self, place: Place) -> tuple[Document | None, Place]:
        """The document that gave the merged data its value at `place`, and the place there."""
        found: list[tuple[Document | None, Any]] = [(it.document, it.data) for it in self._layers]
        for depth, step in enumerate(place):
            if isinstance(step, int):
                for document, value in found:
                    if step < (count := len(value) if isinstance(value, list) else 1):
                        return document, (*place[:depth], step, *place[depth + 1 :])
                    step -= count
                break
            inner = [
                (document, _spelled(value[step], place[: depth + 1]))
                for document, value in found
                if isinstance(value, dict) and value.get(step) is not None
            ]
            if not inner:
                break
            found = inner
        return found[0][0], place

    def _add(self, layer: _Layer, file: str, way: tuple[str, ...]) -> None:
        names = layer.data.get("extends") or []
        for index, name in enumerate(names if isinstance(names, list) else [names]):
            try:
                self._add_base(name, os.path.dirname(file), way)
            except PlacedError as error:
                cause = f"extends: {error.cause}"
                if layer.document is None:
                    raise PolicyError(cause, error.fix) from None
                raise layer.document.error_at(("extends", index), cause, error.fix) from None
        self._layers.append(layer)

    def _add_base(self, name: object, folder: str, way: tuple[str, ...]) -> None:
        if not isinstance(name, str) or "\0" in name:
            raise PlacedError((), "this is not a file's name", "write `extends: [team.yaml]`")
        file = os.path.join(folder, os.path.expanduser(name))
        if not os.path.isfile(file):
            raise PlacedError((), f"{file} is not a file", "name it from this policy's folder")
        if (real := os.path.realpath(file)) in way:
            raise PlacedError((), f"{file} would extend itself", "remove this entry")
        if real in self._seen:
            return
        if len(self.bases) == MOST_BASES:
            raise PlacedError((), f"a policy has at most {MOST_BASES} bases", "join some of them")
        self._seen.add(real)
        self.bases.append(file)
        document = Document(read_text(file), file)
        if not isinstance(document.data, dict):
            raise document.error_at((), "this is not a policy", "give it keys such as `network:`")
        if document.data.get("project"):
            raise document.error_at(("project",), "a base has no project", "move it to the policy")
        if document.data.get("version") not in (None, "1"):
            cause = "this build reads policy version 1"
            raise document.error_at(("version",), cause, "write `version: 1`, or upgrade")
        self._add(_Layer(document.data, document), file, (*way, real))


def _spelled(value: Any, place: Place) -> Any:
    return next((read(value) for where, read in _SPELLINGS.items() if where == place), value)


def _merged(values: list[Any], place: Place) -> Any:
    values = [_spelled(value, place) for value in values if value is not None]
    if not values:
        return None
    if isinstance(values[0], dict):
        mappings = [value for value in values if isinstance(value, dict)]
        keys = dict.fromkeys(key for mapping in mappings for key in mapping)
        return {key: _merged([it.get(key) for it in mappings], (*place, key)) for key in keys}
    if any(isinstance(value, list) for value in values) or place[-1] in ("find", "require"):
        return [item for it in values for item in (it if isinstance(it, list) else [it])]
    return values[0]

"""A request's fields as HTTP/2 has them: well-formed pairs, with names in lower case."""

from collections.abc import Iterator

from sandbox_gateway.http.framing import MOST_FIELDS, Fields, as_lines, sort_fields, special_name
from sandbox_gateway.http.messages import Headers


class _Plain(Fields):
    """None is meant for the gateway, so the pairs need not be made again from their lines."""

    def __init__(self, pairs: Headers, kept: list[bytes]) -> None:
        super().__init__()
        self._pairs, self.kept = pairs, kept

    def __iter__(self) -> Iterator[tuple[bytes, bytes]]:
        return iter(self._pairs)


def sort_pairs(pairs: Headers) -> Fields:
    """As `sort_fields`. A cookie may come in parts (RFC 9113 section 8.2.3)."""
    crumbs = [value for name, value in pairs if len(name) == 6 and name == b"cookie"]
    if len(crumbs) > 1:
        pairs = [field for field in pairs if field[0] != b"cookie"]
        pairs.append((b"cookie", b"; ".join(crumbs)))
    lines = as_lines(pairs)
    if len(lines) > MOST_FIELDS or any(special_name(line) for line in lines):
        return sort_fields(lines)
    return _Plain(pairs, lines)

"""A mapping that is still on its way."""

from collections.abc import Callable, Iterator, Mapping
from functools import cache


class Later(Mapping[str, bytes]):
    """Calls `fetch` at its first use. So a sandbox is built while its gateway is still starting,
    and waits only when it comes to the trust files.
    """

    def __init__(self, fetch: Callable[[], Mapping[str, bytes]]) -> None:
        self._fetch = cache(fetch)

    def __getitem__(self, key: str) -> bytes:
        return self._fetch()[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._fetch())

    def __len__(self) -> int:
        return len(self._fetch())

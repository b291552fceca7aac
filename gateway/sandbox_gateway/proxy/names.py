"""The addresses that stand for names inside a sandbox."""

_FIRST, _COUNT = 1, 65534


class Names:
    """Hands out 198.19.0.0/16. An address is never reused, so a cached answer stays right."""

    def __init__(self) -> None:
        self._addresses: dict[str, str] = {}
        self._names: dict[str, str] = {}

    def address_for(self, name: str) -> str | None:
        """The address of a canonical name, or None once the range is used up."""
        address = self._addresses.get(name)
        if address is None and len(self._names) < _COUNT:
            high, low = divmod(_FIRST + len(self._names), 256)
            address = self._addresses[name] = f"198.19.{high}.{low}"
            self._names[address] = name
        return address

    def host_at(self, address: str) -> str:
        """The name behind an address. Any other address stands for itself."""
        return self._names.get(address, address)

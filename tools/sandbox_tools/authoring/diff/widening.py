from typing import NamedTuple


class Widening(NamedTuple):
    key: str  # The policy key, which starts with its domain.
    example: str  # Something that the sandbox can now do.
    before: str
    after: str

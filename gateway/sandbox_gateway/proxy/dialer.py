"""Resolve an allowed name, check the address, and dial that address."""

import os
from collections.abc import Mapping


class Dialer:
    """One per process: the trust store, the resolver and the parent proxy."""

    def __init__(self, environ: Mapping[str, str] = os.environ) -> None:
        self.own_ports: set[int] = set()  # The gateway's TCP listeners, which are never dialled.

"""`lock=`: only the files that a lock file listed when the policy was sealed."""

import hashlib

from sandbox_gateway.http.messages import Refusal, Request
from sandbox_policy.packages import file_path, location, release_at
from sandbox_policy.rules import Rule

Locked = dict[tuple[str, str], str]  # `Network.locked`, by lock file and entry.


def hashes_for(locked: Locked, rule: Rule, request: Request) -> set[str]:
    """Those of which the reply must have one, if any are known. Refuses what is not listed."""
    path = file_path(request.path)
    keys = [location(request.url.removesuffix(request.path) + path), str(release_at(path))]
    found = [locked[name, key] for name in rule.lock for key in keys if (name, key) in locked]
    hashes = set(" ".join(found).split()) if path == request.path else set()
    names = " or ".join(rule.lock)
    if not found:
        reason = f"it is not a file that {names} listed when this sandbox was made"
    elif request.query and not hashes:
        reason = f"a query could make it another file, and {names} has no hash to tell by"
    elif request.method not in ("GET", "HEAD"):
        reason = "`lock=` allows only downloads"
    else:
        return hashes
    raise Refusal(reason, event={"rule": str(rule)})


class Verifier:
    """Keeps the latest piece back, so that a file with another hash never arrives whole."""

    def __init__(self, wanted: list[set[str]]) -> None:
        self._wanted, self._kept = wanted, b""
        names = {text.partition(":")[0] for hashes in wanted for text in hashes}
        self._states = [hashlib.new(name) for name in names]

    def feed(self, data: bytes) -> bytes:
        for state in self._states:
            state.update(data)
        if data:
            data, self._kept = self._kept, data
        return data

    def end(self) -> bytes:
        found = {f"{state.name}:{state.hexdigest()}" for state in self._states}
        if not all(found & hashes for hashes in self._wanted):
            raise Refusal("the file does not have the hash in the lock file", violation=False)
        return self._kept

"""Decides which requests of a sandbox are inspected. Each check is imported when first needed."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from typing import TYPE_CHECKING

from sandbox_gateway.http.messages import Refusal, Request
from sandbox_gateway.inspect.answers import Answers, Ask
from sandbox_gateway.inspect.bound import Bound
from sandbox_gateway.inspect.marks import Marking
from sandbox_gateway.inspect.tally import MemoryTally, Tally
from sandbox_gateway.proxy.inspection import Inspection
from sandbox_gateway.proxy.outflow import Check, Outflow
from sandbox_policy.canonical import is_address, join_authority
from sandbox_policy.ceiling import CEILING, Bounded
from sandbox_policy.endpoints import endpoint as endpoint_of
from sandbox_policy.errors import PolicyError
from sandbox_policy.rules import covers_host, rule_for
from sandbox_policy.sealed import Credential
from sandbox_policy.trie import Trie

if TYPE_CHECKING:
    from sandbox_gateway.inspect.budget import Store
    from sandbox_gateway.inspect.inference import Account, Call
    from sandbox_gateway.inspect.keys import Key, Keys
    from sandbox_gateway.inspect.leaks.lookout import Lookout
    from sandbox_gateway.inspect.packages.gate import Packages
    from sandbox_policy.decider import Decision

_text = lru_cache(maxsize=4096)(str)  # Of a rule.


class Inspector:
    """One sandbox's inspector.

    `keys` are those of a shared gateway if there is one, else its own; a client that has not
    authenticated is not `keyed`, so they are only scrubbed for it. Without a `store`, the
    budget is counted in this object, and so are bounds and marks without a `tally`.
    """

    def __init__(
        self,
        policy: Bounded,
        *,
        sandbox_id: str,
        keys: Keys | None,
        keyed: bool = True,
        ask: Ask | None = None,
        store: Store | None = None,
        tally: Tally | None = None,
        lookout: Lookout | None = None,
    ) -> None:
        if lookout is None and any(each.network.leaks for each in policy.policies):
            raise PolicyError("this gateway cannot enforce network.leaks", "remove it")
        self._policy = policy
        self._sandbox_id, self._store = sandbox_id, store
        self._tally = tally or MemoryTally()
        self._answers = Answers(ask) if ask else None
        self._lookout = lookout
        self._look = lookout.for_sandbox(ask) if lookout else None
        self._keys = keys if keyed else None
        self._account: Account | None = None
        self._packages: Packages | None = None
        self._thread = ThreadPoolExecutor(1)  # It starts when first needed, and ends with us.
        self._scopes = [
            [(credential, Trie(credential.scopes)) for credential in each.network.credentials]
            for each in policy.policies
        ]
        self._only_leaks = lookout is not None and not any(
            each.inference.backends
            or each.network.credentials
            or any(rule.inspected for rule in each.network.rules)
            for each in policy.policies
        )
        owner = policy.policies[policy.keeper]
        hosts = {(b.host, b.key) for b in owner.inference.backends if b.key}
        hosts |= {(s.host, c.key) for c in owner.network.credentials for s in c.scopes}
        self._key_hosts = [(host, keys[source]) for host, source in hosts] if keys else []

    def claim(self, request: Request, decisions: list[Decision]) -> Inspection | None:
        if self._only_leaks:
            return None
        is_call = any(each.backend for each in decisions)
        credentials = [] if is_call else self._credentials(request)
        # A host may echo a key outside the scope that it was sent in.
        echoes = [key for host, key in self._key_hosts if covers_host(host, request.host)]
        rules = [each.rule for each in decisions if each.rule and each.rule.inspected]
        inspected = any(rule._replace(send=0).inspected for rule in rules)  # A bound reads nothing.
        if not (is_call or credentials or echoes or inspected):
            return None
        from sandbox_gateway.inspect.inspected import Inspected  # noqa: PLC0415

        self._keep_any_host_public(request, decisions)
        call = self._call(request, decisions) if is_call else None
        backend = decisions[self._policy.keeper].backend
        key = self._keys[backend.key] if self._keys and backend and backend.key else None
        limit = self._policy.limits.body
        answers, thread = self._answers, self._thread
        kind = Inspected
        is_cloud = backend and backend.api == "bedrock" or any(each.cloud for each in echoes)
        if is_cloud or hasattr(call, "socket"):
            from sandbox_gateway.inspect.inspected_cloud import CloudInspected  # noqa: PLC0415

            kind = CloudInspected
        inspection = kind(decisions, answers, call, key, credentials, echoes, limit, thread)
        if any(rule.marks or rule.ask_after for rule in rules):
            inspection.marking = Marking(self._tally, answers, request, decisions)
        if any(rule.age or rule.lock for rule in rules):
            from sandbox_gateway.inspect.packages.gate import Gate, Packages  # noqa: PLC0415

            self._packages = self._packages or Packages(self._policy, thread)
            inspection.gate = Gate(self._packages, decisions)
        return inspection

    def outflow(
        self, request: Request, decisions: list[Decision], inspection: Inspection | None
    ) -> Outflow | None:
        """Bounds come last, so that they are charged only what the other checks let pass."""
        rules = [(n, d.rule) for n, d in enumerate(decisions) if d.rule and d.rule.send]
        marking = getattr(inspection, "marking", None) if request.method == "WS" else None
        look = None if self._lookout and self._lookout.is_clean(request) else self._look
        socket = getattr(inspection, "socket", None)
        if not (rules or marking or look or socket):
            return None

        def checks() -> list[Check]:
            found: list[Check] = [look(request, decisions[0])] if look else []
            found += [check for check in (marking, socket) if check]
            return found + [self._bound(_text(r), level, r.send, request) for level, r in rules]

        return Outflow(checks)

    def tunnel_outflow(self, host: str, port: int) -> Outflow | None:
        name = f"tunnel {join_authority(host, port)}"
        checks: list[Check] = [
            self._bound(name, level, most, None)
            for level, policy in enumerate(self._policy.policies)
            for *place, most in policy.network.tunnel_send
            if place == [host, port]
        ]
        return Outflow(lambda: checks) if checks else None

    def _bound(self, rule: str, level: int, most: int, request: Request | None) -> Bound:
        return Bound(self._tally, rule, level, self._policy.whose[level], most, request)

    def _keep_any_host_public(self, request: Request, decisions: list[Decision]) -> None:
        """Connections are kept by host, so `*` must not use one that another rule may open."""
        host = request.host
        for decider, decision in zip(self._policy.deciders, decisions, strict=False):
            if decision.rule and decision.rule.host == "*" and decider.names(host):
                if decider.policy.network.private or is_address(host):
                    hint = rule_for(
                        request.method, request.scheme, host, request.port, request.path
                    )
                    reason = "this host may be reached privately, so its rule must come before `*`"
                    raise Refusal(reason, event={"hint": hint})

    def _credentials(self, request: Request) -> list[tuple[Credential, Credential, Key | None]]:
        """Each credential in scope as the sandbox names it, as the keys' owner does, its key."""
        place = request.scheme, request.host, request.port, request.path, request.query
        named = [
            [item for item, scopes in policy if scopes.decide("GET", *place).action == "allow"]
            for policy in self._scopes
        ]
        found, keeper = [], self._policy.keeper
        for wanted in named[0]:
            for listed in named[1 : keeper or None]:
                if all(item.identity != wanted.identity for item in listed):
                    reason = f"{CEILING}it has no credential {wanted.env} for this URL"
                    raise Refusal(reason, violation=False)
            offered = [item for item in named[keeper] if item.env == wanted.env]
            if not offered:
                raise Refusal(
                    f"the shared gateway's policy has no credential {wanted.env} for this URL,"
                    " and keys come from that policy alone",
                    violation=False,
                )
            owned = offered[0] if keeper else wanted
            found.append((wanted, owned, self._keys[owned.key] if self._keys else None))
        # Where only a ceiling names one, the command still may not bring its own.
        return found + [(item, item, None) for listed in named[1:] for item in listed]

    def _call(self, request: Request, decisions: list[Decision]) -> Call:
        from sandbox_gateway.inspect.budget import MemoryLedger  # noqa: PLC0415
        from sandbox_gateway.inspect.inference import Account, Call  # noqa: PLC0415
        from sandbox_gateway.inspect.repeats import Seen  # noqa: PLC0415

        backends = [each.backend for each in decisions if each.backend]
        if len(backends) != len(decisions) or len({each.api for each in backends}) > 1:
            reason = "the sandbox's policy and its ceiling must both name this backend"
            raise Refusal(reason, violation=False, event={"domain": "inference"})
        if self._account is None:
            ledger = self._store(self._sandbox_id) if self._store else MemoryLedger()
            budget, patience = self._policy.budget, self._policy.limits.reply
            self._account = Account(ledger, budget, patience, {}, Seen())
        # If the two policies differ on the route, its stricter reading is the built-in one.
        endpoint = next((each.endpoint for each in reversed(decisions) if each.endpoint), None)
        account, limit = self._account, self._policy.limits.body

        def new(endpoint: str | None) -> Call:
            if backends[0].api in ("anthropic", "openai", "gemini"):
                return Call(backends, endpoint, account, limit)
            from sandbox_gateway.inspect.clouds.call import CloudCall  # noqa: PLC0415

            return CloudCall(backends, endpoint, account, limit, request.path)

        posted = (endpoint_of(backend, "POST", request.path) for backend in backends)
        if request.method == "WS" and set(posted) == {"responses"}:
            from sandbox_gateway.inspect.responses_socket import Handshake, Socket  # noqa: PLC0415

            return Handshake(
                backends, account, limit, Socket(lambda: new("responses"), self._thread)
            )
        return new(endpoint)

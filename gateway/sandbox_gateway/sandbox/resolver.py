"""The stub resolver. It answers from the policy alone, and has no way to forward a query."""

import functools
from collections.abc import Callable

from dnslib import CLASS, QTYPE, RCODE, RR, A, DNSHeader, DNSQuestion, DNSRecord
from dnslib.label import DNSBuffer

from sandbox_gateway.sandbox.datagrams import Datagrams
from sandbox_policy.canonical import canonical_host
from sandbox_policy.errors import UrlError
from sandbox_policy.rules import covers_host, rule_for

_TTL = 3600
# Programs ask for these by themselves, and no such name leads out of a network.
_LOCAL_SUFFIXES = (".arpa", ".local", ".localhost", ".localdomain")


class Resolver:
    def __init__(self, port: Datagrams, address_for: Callable[[str], str | None]) -> None:
        self.session, self.refuse, self._address_for = port.session, port.refuse, address_for

    @functools.cached_property
    def _dropped(self) -> set[str]:
        return {
            rule.host
            for rule in self.session.verdicts.policy.own.policy.network.rules
            if rule.action == "drop"
        }

    def answer(self, query: bytes) -> bytes | None:
        if len(query) < 12 or query[2] & 0x80:  # Not a query.
            return None
        buffer = DNSBuffer(query)
        asked = DNSHeader.parse(buffer)
        header = DNSHeader(id=asked.id, qr=1, aa=1, ra=1, rd=asked.rd)
        try:
            if asked.opcode or asked.q != 1:
                raise ValueError("not one plain question")
            question = DNSQuestion.parse(buffer)
            reply = DNSRecord(header, q=question)
            reply.pack()
        except Exception:  # dnslib has no one type for bad input.
            header.rcode = RCODE.FORMERR
            return bytes(DNSRecord(header).pack())

        name = b".".join(question.qname.label).decode("latin-1")
        host = self._permit(name, question.qtype in (QTYPE.A, QTYPE.AAAA))
        if host is None:
            header.rcode = RCODE.NXDOMAIN
        elif (question.qtype, question.qclass) == (QTYPE.A, CLASS.IN):
            if address := self._address_for(host):
                reply.add_answer(RR(question.qname, QTYPE.A, ttl=_TTL, rdata=A(address)))
            else:
                header.rcode = RCODE.SERVFAIL
                self.refuse("this sandbox has looked up too many names", violation=False, host=host)
        return bytes(reply.pack())

    def _permit(self, name: str, wants_address: bool) -> str | None:
        """The canonical name if it may be answered. Otherwise the refusal is recorded."""
        try:
            host = canonical_host(name)
        except UrlError:
            self.refuse("this is not a host name", violation=wants_address, host=name)
            return None
        verdicts = self.session.verdicts
        own = verdicts.policy.own
        if verdicts.could_allow(host):
            return host
        if host.endswith(_LOCAL_SUFFIXES) or "." not in host or host.startswith("_"):
            self.refuse("no rule names this host", violation=False, quiet=True, host=host)
        elif own.could_allow(host):
            cut = verdicts.is_cut
            reason = "the network is cut" if cut else "the gateway's policy does not name this host"
            self.refuse(reason, violation=not cut, host=host)
        elif any(covers_host(pattern, host) for pattern in self._dropped):
            self.refuse("a rule drops this host's requests", violation=False, quiet=True, host=host)
        else:
            decision = own.decide("GET", "https", host, 443, "/", "")
            if decision.domain == "inference" or decision.rule:
                self.refuse(decision.reason, domain=decision.domain, host=host)
            else:
                hint = rule_for("GET", "https", host, 443, "/")
                self.refuse("no rule names this host", hint=hint, host=host)
        return None

"""Whoever has no key can change nothing in a signed log, its closing record included."""

import hashlib
import json
import subprocess

import pytest

from sandbox_gateway.link.audit.signing import checker, signer
from sandbox_gateway.link.audit.verify import verify
from sandbox_gateway.link.audit.writer import AuditWriter
from sandbox_gateway.sandbox.log import note


class Signed:
    """A gateway's chain, and the run's that vouches for it."""

    def __init__(self, folder):
        key, public = folder / "audit.key", folder / "audit.pub"
        subprocess.run(["openssl", "genpkey", "-algorithm", "ed25519", "-out", key], check=True)
        subprocess.run(["openssl", "pkey", "-in", key, "-pubout", "-out", public], check=True)
        self._check, self._path = checker(str(public)), folder / "log"
        with self._path.open("ab") as file:
            gateway, run = (AuditWriter(file.fileno(), "box", "0" * 64) for _ in range(2))
            for writer in (gateway, run):
                writer.record(note("start", "it began"))
            run.close(gateway.close(), sign=signer(str(key)))
        *self.lines, last = self._path.read_text().splitlines(keepends=True)
        self.close, self.before = json.loads(last), json.loads(self.lines[1])["hash"]
        del self.close["hash"]

    def faults(self, lines, close, before=None, spaces="", key=True, **options):
        body = json.dumps(close, separators=(",", ":"))[:-1] + spaces
        digest = hashlib.sha256(((before or self.before) + body).encode()).hexdigest()
        self._path.write_text("".join(lines) + f'{body},"hash":"{digest}"}}\n')
        return verify(self._path, signed=self._check if key else None, **options).faults


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    return Signed(tmp_path_factory.mktemp("signed"))


@pytest.mark.parametrize(
    "change",
    [
        {"method": "GET", "url": "https://made-up.test/"},
        {"user": "ben"},
        {"sandbox": "another"},
        {"policy": "1" * 64},
        {"reason": "all was well"},
        {"time": "any text"},
    ],
)
def test_a_closing_record_can_be_made_to_say_nothing_else(log, change):
    assert not log.faults(log.lines, log.close)
    assert not log.faults(log.lines, log.close | change, key=False)
    assert log.faults(log.lines, log.close | change)


def test_nor_can_it_be_padded_to_fill_the_place_of_a_run_that_was_cut_out(log):
    assert not log.faults(log.lines, log.close, spaces=" " * 900, key=False)
    assert log.faults(log.lines, log.close, spaces=" " * 900)


def test_a_closing_record_cannot_claim_that_all_the_rest_is_in_an_earlier_file(log):
    gateways = [log.lines[0], log.lines[2]]
    moved = log.close | {"previous": log.before, "at": 0}
    assert log.faults(gateways, moved, rotated=True, excerpt=True)
    both = "\n".join([log.before, *moved.pop("chains")])  # The signed text is the same.
    assert log.faults([], moved | {"previous": both}, both, rotated=True)

"""Two real gateways and a real Valkey, with one sandbox linked to both."""

import asyncio
import contextlib
import http.client
import json
import os
import shutil
import signal
import subprocess
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
import valkey

from sandbox_certs.authority import Authority
from sandbox_gateway.inspect.budget import MemoryLedger
from sandbox_gateway.link.remote import RemoteLink
from sandbox_gateway.sandbox.valkey import KEY_PREFIX, ValkeyStore
from sandbox_policy.errors import PolicyError
from sandbox_policy.load.loader import load_policy
from sandbox_policy.sealed import Budget
from support.backends import INPUT, JSON, TOKENS
from support.cluster import write_identity
from support.gateway import Gateway, policy, request_through, until

PROMPT = {"user": "word " * (INPUT * 4 // 5 - 12)}
CALLS = 24


class Valkey:
    def __init__(self, folder):
        assert shutil.which("valkey-server"), "this test needs valkey-server on PATH"
        self.folder, self.url = folder, f"unix://{folder}/v.sock"
        self.client = valkey.Valkey.from_url(self.url)

    def start(self):
        flags = ["--port", "0", "--unixsocket", "v.sock", "--appendonly", "yes"]
        command = ["valkey-server", *flags]
        self.process = subprocess.Popen(command, cwd=self.folder, stdout=subprocess.DEVNULL)
        until(self.answers)

    def answers(self):
        with contextlib.suppress(valkey.ValkeyError):
            return self.client.ping()
        return False

    def stop(self):
        self.process.terminate()
        self.process.wait()

    def counts(self):
        return {k.decode(): int(v) for k, v in self.client.hgetall(KEY_PREFIX + "box").items()}


@pytest.fixture
def store(tmp_path_factory):
    server = Valkey(tmp_path_factory.mktemp("v"))
    server.start()
    yield server
    server.stop()


class Replica(contextlib.ExitStack):
    def __init__(self, folder, backend, url):
        super().__init__()
        folder.mkdir()
        clients = Authority.ephemeral()
        (folder / "clients.pem").write_bytes(clients.ca_pem)
        cert, key = write_identity(clients, folder, "box")
        inference = {"backends": [backend.entry("anthropic")], "budget": {"tokens": CALLS * TOKENS}}
        flags = {"remote": "127.0.0.1:0", "client_ca": "clients.pem", "valkey": url, "listen": None}
        gateway = Gateway(folder, policy(inference=inference), env=backend.env, **flags)
        self.gateway, self.backend = self.enter_context(gateway), backend
        address = f"127.0.0.1:{gateway.remote_port}"
        self.relay = RemoteLink(
            address, ca=gateway.ca_file, cert=cert, key=key, on_refusal=lambda _: 0
        )
        self.callback(self.relay.close)
        digest = load_policy(gateway.policy, workdir=str(folder)).digest
        self.relay.attach(digest, ("127.0.0.1", 0), etc="/trust")
        self.relay.hand_over()

    def call(self):
        url, document = self.backend.call("anthropic", PROMPT)
        body, ca = json.dumps(document), self.gateway.ca_file
        try:
            return request_through(self.relay.port, ca, "POST", url, body, JSON).status
        except (OSError, http.client.HTTPException) as error:
            return repr(error)

    def kill(self):
        for pid in (self.gateway.process.pid, *self.gateway.children()):
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)


@pytest.fixture
def replica(tmp_path, backend):
    with contextlib.ExitStack() as stack:
        yield lambda name, url: stack.enter_context(Replica(tmp_path / name, backend, url))


def load(*replicas):
    with ThreadPoolExecutor(32) as pool:
        return list(pool.map(Replica.call, replicas * (3 * CALLS // len(replicas))))


def test_two_replicas_hold_one_budget_under_load(backend, store, replica):
    statuses = load(replica("a", store.url), replica("b", store.url))
    assert Counter(statuses) == {200: CALLS, 403: 2 * CALLS}
    assert 200 in statuses[0::2] and 200 in statuses[1::2]
    assert len(backend.seen) == CALLS
    assert store.counts() == {"tokens": CALLS * TOKENS, "requests": CALLS}


def test_without_a_store_each_replica_has_its_own(replica):
    assert load(replica("a", None), replica("b", None)).count(200) == 2 * CALLS


def test_a_lost_replicas_calls_stay_charged_and_the_other_spends_the_rest(backend, store, replica):
    lost, left = replica("a", store.url), replica("b", store.url)
    backend.may_answer.clear()
    with ThreadPoolExecutor(5) as pool:
        calls = [pool.submit(lost.call) for _ in range(5)]
        until(lambda: len(backend.seen) == 5)
        lost.kill()
    assert 200 not in {call.result() for call in calls}
    charged = store.counts()["tokens"]
    assert charged >= 5 * TOKENS
    backend.may_answer.set()
    statuses = load(left)
    assert set(statuses) == {200, 403}
    # The last call may be a shorter one.
    assert abs(statuses.count(200) * TOKENS - (CALLS * TOKENS - charged)) < TOKENS
    assert len(backend.seen) <= CALLS


def test_calls_are_refused_while_the_store_is_down_or_has_lost_its_counts(backend, store, replica):
    gateway = replica("a", store.url)
    assert gateway.call() == 200
    until(lambda: store.counts() == {"tokens": TOKENS, "requests": 1})
    store.stop()
    assert gateway.call() == 503 and len(backend.seen) == 1
    store.start()
    until(lambda: gateway.call() == 200)
    until(lambda: store.counts() == {"tokens": 2 * TOKENS, "requests": 2})
    store.client.flushall()
    assert gateway.call() == 403 and len(backend.seen) == 2


async def test_valkey_answers_as_the_ledger_in_memory_does(store):
    shared = ValkeyStore(store.url)
    budget, answers = Budget(tokens=10**15, requests=4), []
    for ledger in (MemoryLedger(), shared("box")):
        first = await ledger.take(budget, 1, 10**15 - 50)
        told = [first, await ledger.take(budget, 10, 80)]
        ledger.settle(first.lease, -10, 0)
        while (await ledger.take(budget, 70, 80)).verdict == "wait":
            await asyncio.sleep(0.01)
        for least, most in [(70, 80), (10, 80), (0, 0), (0, 0), (0, 0)]:
            told.append(await ledger.take(budget, least, most))
        for answer in told[1:]:
            if answer.verdict == "granted":
                ledger.settle(answer.lease, 0, 0)
        answers.append([answer[:2] for answer in told])
    await shared.close()
    assert answers[0] == answers[1]
    assert {verdict for verdict, _ in answers[0]} == {"granted", "wait", "tokens", "requests"}


def test_a_bad_address_is_explained_without_its_password():
    with pytest.raises(PolicyError, match="not a Valkey URL") as caught:
        ValkeyStore("http://:hunter22@localhost")
    assert "hunter22" not in str(caught.value)


async def test_a_crowd_of_waiting_calls_does_not_ask_the_store_at_once(store):
    ledger = ValkeyStore(store.url)("box")
    loop = asyncio.get_running_loop()
    turns = [asyncio.create_task(ledger.changed()) for _ in range(400)]
    woke = []
    for turn in turns[:40]:
        await turn
        woke.append(loop.time())
    for turn in turns:
        turn.cancel()
    assert woke[-1] - woke[0] > 0.5

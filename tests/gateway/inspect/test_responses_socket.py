"""Over a WebSocket, each `response.create` meets what its POST would."""

import contextlib
import json
import ssl
import threading

import pytest
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect
from websockets.sync.server import serve

from support.backends import KEY, TEXT, TOKENS
from support.gateway import policy, until

HOST = "llm.example.com"
CREATE = {"type": "response.create", "model": "gpt-test", "input": "Hi", "max_output_tokens": 500}


@pytest.fixture
def server(backend):
    def handler(socket):
        server.headers = socket.request.headers
        with contextlib.suppress(ConnectionClosed):
            for message in socket:
                server.seen.append(request := json.loads(message))
                assert backend.may_answer.wait(60)
                _, events = backend._responses(request)
                events[-1]["response"]["instructions"] = request.get("instructions", KEY)
                for event in [{"type": "error"}] if request["input"] == "bad" else events:
                    socket.send(json.dumps(event))

    context = backend.upstreams.authority.new_context([HOST], ("http/1.1",))
    context.num_tickets = 0
    with serve(handler, "127.0.0.1", 0, ssl=context, max_size=None) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        server.seen, server.place = [], f"{HOST}:{server.socket.getsockname()[1]}"
        yield server
        backend.may_answer.set()


@pytest.fixture
def start(backend, server, keyed):
    def start(routes=("WS /v1/responses",), **budget):
        entry = backend.entry("openai", url=f"https://{server.place}/v1", routes=list(routes))
        session = keyed(policy(inference={"backends": [entry], "budget": budget}), backend.env)
        session.tls = ssl.create_default_context(cafile=session.ca_file)
        # This client reads and writes on two threads, and can hang on a ticket of TLS 1.3.
        session.tls.maximum_version = ssl.TLSVersion.TLSv1_2
        session.dial = lambda path="responses": connect(
            f"wss://{server.place}/v1/{path}", proxy=session.proxy, ssl=session.tls, max_size=None
        )
        return session

    return start


def last_event(socket):
    while (event := json.loads(socket.recv(60)))["type"] not in ("response.completed", "error"):
        pass
    return event


def ask(socket, **changes):
    socket.send(json.dumps(CREATE | changes))
    return last_event(socket)


def test_calls_get_the_key_are_counted_and_may_continue_each_other(start, server):
    session = start()
    with session.dial() as socket:
        first = ask(socket)["response"]
        assert first["instructions"] == "*" * len(KEY)
        assert ask(socket, input="bad") == {"type": "error"}
        second = ask(socket, previous_response_id=first["id"], instructions="word " * 60_000)
        assert second["response"]["output"][0]["content"][0]["text"] == TEXT
    assert server.headers["authorization"] == f"Bearer {KEY}"
    assert session.charges(3) == [TOKENS, 0, TOKENS]


@pytest.mark.parametrize(
    "changes, said",
    [
        ({"model": "other"}, "`models`"),
        ({"tools": [{"type": "web_search"}]}, "web-search"),
        ({"previous_response_id": "theirs"}, "stored-data"),
        ({"type": "response.steer"}, "only response.create"),
        ({"Type": "response.steer"}, "two ways"),
    ],
)
def test_a_refused_call_is_an_error_event_and_ends_the_socket(start, server, changes, said):
    session = start()
    with session.dial() as socket:
        assert said in ask(socket, **changes)["error"]["message"]
        with pytest.raises(ConnectionClosed):
            socket.recv(60)
    (denied,) = until(lambda: [event for event in session.events if event["decision"] == "deny"])
    assert denied["domain"] == "inference" and server.seen == []


def test_calls_sent_at_once_share_one_budget(start, server):
    with start(tokens=230).dial() as socket:
        for lane in "abc":
            socket.send(json.dumps(CREATE | {"stream_id": lane}))
        ends = [last_event(socket) for _ in range(3)]
    assert [call["max_output_tokens"] for call in server.seen] == [204, 104]
    assert "budget of 230 tokens is spent" in ends[2]["error"]["message"]


def test_neither_a_pong_nor_hanging_up_refunds_a_call(start, server, backend):
    session = start()
    backend.may_answer.clear()
    with session.dial() as socket:
        socket.send(json.dumps(CREATE))
        until(lambda: server.seen)
        assert socket.ping(b'{"type": "error"}').wait(60)
    assert session.charges(1)[0] > 500


def test_only_a_route_opens_it_and_no_other_socket(start):
    for session, path in (start([]), "responses"), (start(["WS /v1"]), "realtime"):
        with pytest.raises(InvalidStatus, match="403"):
            session.dial(path)


@pytest.mark.long
def test_the_official_sdk_connects(start, server):
    import openai

    session = start()
    client = openai.OpenAI(base_url=f"https://{server.place}/v1", api_key="placeholder")
    options = {"proxy": session.proxy, "ssl": session.tls}
    with client.responses.connect(websocket_connection_options=options) as connection:
        connection.response.create(model="gpt-test", input="Hi")
        done = next(event for event in connection if event.type == "response.completed")
    assert done.response.output_text == TEXT and session.charges(1) == [TOKENS]

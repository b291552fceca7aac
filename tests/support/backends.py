"""A stand-in for the Anthropic, OpenAI and Gemini APIs, served by an `Origin`.

    with StandIn(tmp_path) as backend:
        policy = {"inference": {"backends": [backend.entry("anthropic")]}, ...}
        ... run a gateway with `backend.env`, and `private: [127.0.0.0/8]` in its policy ...

It answers only to KEY. It says TEXT, or makes `tool_call` if that tool is offered and the
conversation does not end with a tool's result. Each reply reports TOKENS tokens.
"""

import contextlib
import itertools
import json
import select
import socket
import socketserver
import threading

from support.origin import Origin

KEY = "made-up-key-7Hq2Lx9Vb4Nc8Rt1Zk5W"
WORDS = ("Hello", " from", " outside.")
TEXT = "".join(WORDS)
INPUT, OUTPUT = 70, 30
TOKENS = INPUT + OUTPUT
MODELS = {"anthropic": "claude-test", "openai": "gpt-test", "gemini": "gemini-test"}
JSON = {"content-type": "application/json"}
_KEY_HEADERS = ("authorization", "x-api-key", "x-goog-api-key")


class StandIn(Origin):
    def __init__(self, folder, hosts=("llm.example.com",), *, tls=True):
        super().__init__(folder, hosts, tls=tls, handler=self.answer)
        self.env = {**self.env, "STAND_IN_KEY": KEY}
        self.tool_call = ("get_weather", {"url": "https://weather.example.com/paris"})
        self.may_answer, self.may_finish = threading.Event(), threading.Event()
        self.may_answer.set()  # Clear it to delay every reply.
        self.may_finish.set()  # Clear it to pause each stream after its first word.
        self._ids = itertools.count(1)

    def entry(self, api, **changes):
        """This server as one of a policy's `inference.backends`."""
        url = self.url("/v1" if api == "openai" else "")
        entry = {"api": api, "url": url, "key": {"env": "STAND_IN_KEY"}, "models": [MODELS[api]]}
        return {**entry, **changes}

    def call(self, api, fields=None, *, model=None, stream=False):
        """The URL and body of a small call, with `fields` added."""
        model, fields = model or MODELS[api], fields or {}
        if api == "gemini":
            action = "streamGenerateContent?alt=sse" if stream else "generateContent"
            limit = {"generationConfig": {"maxOutputTokens": OUTPUT}}
            return self.url(f"/v1/models/{model}:{action}"), {**limit, **fields}
        path = "/v1/messages" if api == "anthropic" else "/v1/chat/completions"
        path = "/v1/responses" if "input" in fields else path
        return self.url(path), {"model": model, "max_tokens": OUTPUT, "stream": stream, **fields}

    def close(self):
        self.may_answer.set()
        self.may_finish.set()
        super().close()

    def answer(self, seen):
        keys = [value for name in _KEY_HEADERS for value in seen.headers.get_all(name, [])]
        if keys not in ([KEY], [f"Bearer {KEY}"]):
            return 401, JSON, b'{"error": {"message": "the stand-in wants its own key, once"}}'
        assert self.may_answer.wait(120)
        path = seen.path.partition("?")[0]
        request = json.loads(seen.body) if seen.body.startswith(b"{") else {}
        if path.endswith("/messages"):
            whole, events = self._messages(request)
        elif path.endswith("/chat/completions"):
            whole, events = self._chat(request)
        elif path.endswith("/responses"):
            whole, events = self._responses(request)
        elif path.lower().endswith("generatecontent"):
            whole, events = self._generate(request)
        else:
            whole = {"input_tokens": INPUT, "totalTokens": INPUT, "data": [], "models": []}
        if request.get("stream") or ":stream" in path:
            return 200, {"content-type": "text/event-stream"}, self._stream(events)
        return 200, JSON, json.dumps(whole).encode()

    def _stream(self, events):
        for event in events:
            name = f"event: {event['type']}\n" if "type" in event else ""
            text = event if isinstance(event, str) else json.dumps(event)
            yield f"{name}data: {text}\n\n".encode()
            if f'"{WORDS[0]}"' in text:
                assert self.may_finish.wait(120)

    def _calls(self, request, turns, result_marker):
        offered = f'"{self.tool_call[0]}"' in json.dumps([request.get("tools"), turns])
        turns = [turn for turn in turns if turn.get("role") not in ("system", "developer")]
        return offered and result_marker not in json.dumps(turns[-2:])

    def _messages(self, request):
        name, arguments = self.tool_call
        if self._calls(request, request.get("messages", []), '"tool_result"'):
            block = {"type": "tool_use", "id": f"toolu_{next(self._ids)}", "name": name}
            start, block, stop = {**block, "input": {}}, {**block, "input": arguments}, "tool_use"
            deltas = [{"type": "input_json_delta", "partial_json": json.dumps(arguments)}]
        else:
            start, block = {"type": "text", "text": ""}, {"type": "text", "text": TEXT}
            deltas, stop = [{"type": "text_delta", "text": word} for word in WORDS], "end_turn"
        usage = {"input_tokens": INPUT - 20, "cache_read_input_tokens": 20, "output_tokens": 1}
        message = {"id": f"msg_{next(self._ids)}", "type": "message", "role": "assistant"}
        message |= {"model": request.get("model"), "content": [], "usage": usage}
        last = {"output_tokens": OUTPUT}
        return {**message, "content": [block], "stop_reason": stop, "usage": usage | last}, [
            {"type": "message_start", "message": message},
            {"type": "content_block_start", "index": 0, "content_block": start},
            *({"type": "content_block_delta", "index": 0, "delta": delta} for delta in deltas),
            {"type": "content_block_stop", "index": 0},
            {"type": "message_delta", "delta": {"stop_reason": stop}, "usage": last},
            {"type": "message_stop"},
        ]

    def _chat(self, request):
        name, arguments = self.tool_call
        if self._calls(request, request.get("messages", []), '"tool_call_id"'):
            function = {"name": name, "arguments": json.dumps(arguments)}
            call = {"index": 0, "id": "call_1", "type": "function", "function": function}
            message = {"role": "assistant", "content": None, "tool_calls": [call]}
            deltas, stop = [message], "tool_calls"
        else:
            message = {"role": "assistant", "content": TEXT}
            deltas, stop = [{"content": word} for word in WORDS], "stop"
        head = {"id": "chat_1", "object": "chat.completion", "created": 1, "model": "gpt-test"}
        usage = {"prompt_tokens": INPUT, "completion_tokens": OUTPUT, "total_tokens": TOKENS}
        events = [{**head, "choices": [{"index": 0, "delta": delta}]} for delta in deltas]
        events.append({**head, "choices": [{"index": 0, "delta": {}, "finish_reason": stop}]})
        if request.get("stream_options", {}).get("include_usage"):
            events.append({**head, "choices": [], "usage": usage})
        choice = {"index": 0, "message": message, "finish_reason": stop}
        return {**head, "choices": [choice], "usage": usage}, [*events, "[DONE]"]

    def _responses(self, request):
        name, arguments = self.tool_call
        number, turns = next(self._ids), request.get("input")
        item, deltas = {"id": f"item_{number}", "status": "completed"}, []
        if self._calls(request, turns if isinstance(turns, list) else [], '_call_output"'):
            item |= {"call_id": f"call_{number}", "name": name}
            if isinstance(arguments, str):
                item |= {"type": "custom_tool_call", "input": arguments}
            else:
                item |= {"type": "function_call", "arguments": json.dumps(arguments)}
            start = item
        else:
            start = {**item, "type": "message", "role": "assistant", "content": []}
            item = {**start, "content": [{"type": "output_text", "text": TEXT, "annotations": []}]}
            place = {"item_id": item["id"], "output_index": 0, "content_index": 0}
            deltas = [{"type": "response.output_text.delta", **place, "delta": w} for w in WORDS]
        usage = {"input_tokens": INPUT, "output_tokens": OUTPUT, "total_tokens": TOKENS}
        head = {"id": f"resp_{number}", "object": "response", "model": request.get("model")}
        whole = {**head, "status": "completed", "output": [item], "usage": usage}
        return whole, [
            {"type": "response.created", "response": {**head, "output": [], "usage": None}},
            {"type": "response.output_item.added", "output_index": 0, "item": start},
            *deltas,
            {"type": "response.output_item.done", "output_index": 0, "item": item},
            {"type": "response.completed", "response": whole},
        ]

    def _generate(self, request):
        def chunk(part, total, **more):
            candidate = {"content": {"role": "model", "parts": [part]}, **more}
            usage = {"promptTokenCount": INPUT, "totalTokenCount": total}
            return {"candidates": [candidate], "usageMetadata": usage}

        name, arguments = self.tool_call
        if self._calls(request, request.get("contents", []), '"functionResponse"'):
            call = {"functionCall": {"name": name, "args": arguments}}
            whole = chunk(call, TOKENS, finishReason="STOP")
            return whole, [whole]
        events = [chunk({"text": word}, INPUT + 1) for word in WORDS[:-1]]
        events.append(chunk({"text": WORDS[-1]}, TOKENS, finishReason="STOP"))
        return chunk({"text": TEXT}, TOKENS, finishReason="STOP"), events


@contextlib.contextmanager
def in_place_of_providers(origin):
    """The environment for a gateway whose every HTTPS request, to any port, ends at `origin`.

    It is a parent proxy, so that a policy can keep a provider's own URL.
    """

    class Tunnel(socketserver.StreamRequestHandler):
        def handle(self):
            while self.rfile.readline().strip():
                pass
            with socket.create_connection(("127.0.0.1", origin.port)) as far:
                self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
                other = {self.connection: far, far: self.connection}
                with contextlib.suppress(ConnectionError):
                    while data := (end := select.select(other, [], [])[0][0]).recv(1 << 16):
                        other[end].sendall(data)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Tunnel) as server:
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        env = {name: value for name, value in origin.env.items() if name.lower() != "no_proxy"}
        try:
            yield {**env, "https_proxy": f"http://127.0.0.1:{server.server_address[1]}"}
        finally:
            server.shutdown()

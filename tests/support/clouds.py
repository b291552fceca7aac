"""A stand-in for Bedrock, Vertex and Azure, and for the two services that give out their tokens.

Its keys are made up. `NO_METADATA` keeps every cloud's library from looking for real ones, and
with `in_place_of_providers` all of their requests end here.
"""

import base64
import json
import os
import struct
from urllib.parse import parse_qs, unquote
from zlib import crc32

from support.backends import INPUT, JSON, KEY, OUTPUT, TEXT, TOKENS, WORDS, StandIn

NO_METADATA = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "NO_GCE_CHECK": "true",
    "METADATA_SERVER_DETECTION": "none",
    "AZURE_TOKEN_CREDENTIALS": "EnvironmentCredential",
}
os.environ.update(NO_METADATA)

AWS = {
    "AccessKeyId": "ASIAMADEUPFORTESTS01",
    "SecretAccessKey": "made/up+secret/9Xk2Lq7Vb4Nc8Rt1Zk5W3Hd6J",
    "SessionToken": "made-up-session/Tg5Yh8Uj2Ik4+Ol6Pz0==",
}
BEDROCK = "bedrock-runtime.eu-west-1.amazonaws.com"
VERTEX = "europe-west1-aiplatform.googleapis.com"
AZURE = "res.services.ai.azure.com"
BUCKET = "reports.s3.eu-west-1.amazonaws.com"
LOGINS = ("oauth2.googleapis.com", "login.microsoftonline.com")
PLACE = "/v1/projects/p-1/locations/europe-west1"
CLAUDE, NOVA = "eu.anthropic.claude-test-v1:0", "amazon.nova-test-v1:0"
EVENT_STREAM = {"content-type": "application/vnd.amazon.eventstream"}
DOCUMENTS = {
    "aws": AWS,
    "google": {
        "type": "authorized_user",
        "client_id": "made-up",
        "client_secret": "made-up-client-secret",
        "refresh_token": "made-up-refresh-token",
    },
    "azure": {"tenant": "made-up", "appId": "made-up", "password": "made-up-client-secret"},
}
_BACKENDS = {
    "bedrock": (f"https://{BEDROCK}", "aws", ["*anthropic.claude-*", "amazon.nova-*"]),
    "vertex": (f"https://{VERTEX}{PLACE}", "google", ["claude-*", "gemini-test"]),
    "azure": (f"https://{AZURE}", "azure", ["my-gpt", "claude-*"]),
}


def backend(api, plain=False, **changes):
    """One of a policy's `inference.backends`. Unless `plain`, the cloud's library makes its key."""
    url, vendor, models = _BACKENDS[api]
    key = {"env": "STAND_IN_KEY"} if plain else {"cloud": vendor, "env": f"{vendor.upper()}_JSON"}
    return {"api": api, "url": url, "key": key, "models": models, **changes}


def frame(kind, payload, message_type="event"):
    headers = {":message-type": message_type, f":{message_type}-type": kind}
    head = b"".join(
        struct.pack(f"!B{len(name)}sBH", len(name), name.encode(), 7, len(value)) + value.encode()
        for name, value in (headers | {":content-type": "application/json"}).items()
    )
    body = json.dumps(payload).encode()
    start = struct.pack("!II", 16 + len(head) + len(body), len(head))
    start += struct.pack("!I", crc32(start)) + head + body
    return start + struct.pack("!I", crc32(start))


def is_signed(seen, service):
    """Whether botocore, given the request as it arrived, makes the same signature."""
    from botocore.auth import S3SigV4Auth, SigV4Auth
    from botocore.awsrequest import AWSRequest
    from botocore.credentials import Credentials

    sent = seen.headers.get_all("authorization", [""])
    names = sent[0].partition("SignedHeaders=")[2].partition(",")[0].split(";")
    if len(sent) != 1 or seen.headers["x-amz-security-token"] != AWS["SessionToken"]:
        return False
    if {name.lower() for name in seen.headers if name.lower().startswith("x-amz-")} - set(names):
        return False
    url = f"https://{seen.headers['host']}{seen.path}"
    request = AWSRequest(seen.method, url, {name: seen.headers[name] for name in names}, seen.body)
    request.context["timestamp"] = seen.headers["x-amz-date"]
    kind = S3SigV4Auth if service == "s3" else SigV4Auth
    signer = kind(Credentials(*AWS.values()), service, "eu-west-1")
    if seen.headers["x-amz-content-sha256"] not in ("UNSIGNED-PAYLOAD", signer.payload(request)):
        return False
    text = signer.string_to_sign(request, signer.canonical_request(request))
    return sent[0].endswith(f"Signature={signer.signature(text, request)}")


class Clouds(StandIn):
    def __init__(self, folder):
        super().__init__(folder, (BEDROCK, VERTEX, AZURE, BUCKET, *LOGINS))
        self.env |= {f"{name.upper()}_JSON": json.dumps(text) for name, text in DOCUMENTS.items()}
        self.env |= {**NO_METADATA, "REQUESTS_CA_BUNDLE": str(self.ca_file)}
        self.tokens, self.lifetime = [], 3600

    @property
    def calls(self):
        return [seen for seen in self.seen if seen.headers["host"] not in LOGINS]

    def answer(self, seen):
        if seen.headers["host"] in LOGINS:
            return self._log_in(seen)
        if not self._is_known(seen):
            return 403, JSON, b'{"message": "the stand-in wants its own key, once"}'
        path, request = seen.path.partition("?")[0], json.loads(seen.body or b"{}")
        if seen.headers["host"] == BEDROCK:
            return self._bedrock(unquote(path), request)
        if "count" in path.rpartition("/")[2]:
            return 200, JSON, json.dumps({"input_tokens": INPUT, "totalTokens": INPUT}).encode()
        for name in ("authorization", "api-key", "x-api-key"):
            del seen.headers[name]
        seen.headers["x-api-key"] = KEY
        is_claude = path.lower().endswith("rawpredict")
        return super().answer(seen._replace(path="/v1/messages") if is_claude else seen)

    def _is_known(self, seen):
        names = ("authorization", "api-key", "x-api-key")
        sent = [(name, value) for name in names for value in seen.headers.get_all(name, [])]
        plain = "authorization", f"Bearer {KEY}"
        if seen.headers["host"] == AZURE:
            plain = "x-api-key" if seen.path.startswith("/anthropic") else "api-key", KEY
        known = [[plain], *([("authorization", f"Bearer {token}")] for token in self.tokens[-1:])]
        return sent in known or (len(sent) == 1 and is_signed(seen, "bedrock"))

    def _log_in(self, seen):
        if seen.method == "GET":
            base = "https://login.microsoftonline.com/made-up"
            found = {"token_endpoint": f"{base}/token", "authorization_endpoint": f"{base}/ask"}
            return 200, JSON, json.dumps({**found, "issuer": f"{base}/v2.0"}).encode()
        if parse_qs(seen.body.decode()).get("client_secret") != ["made-up-client-secret"]:
            said = {"error": "invalid_client", "error_description": seen.body.decode()}
            return 400, JSON, json.dumps(said).encode()
        self.tokens.append(f"made-up-token-{len(self.tokens)}-Qw3Er5Ty7Ui9")
        token = {"access_token": self.tokens[-1], "expires_in": self.lifetime}
        return 200, JSON, json.dumps({**token, "token_type": "Bearer"}).encode()

    def _bedrock(self, path, request):
        action = path.rpartition("/")[2]
        if action.startswith("invoke"):
            whole, events = self._messages(request)
            texts = (base64.b64encode(json.dumps(event).encode()).decode() for event in events)
            frames = [frame("chunk", {"bytes": text}) for text in texts]
            first_word = 2
        else:
            usage = {"inputTokens": INPUT - 20, "cacheReadInputTokens": 20, "outputTokens": OUTPUT}
            last = {"usage": {**usage, "totalTokens": TOKENS}, "metrics": {"latencyMs": 1}}
            message = {"role": "assistant", "content": [{"text": TEXT}]}
            whole = {"output": {"message": message}, "stopReason": "end_turn", **last}
            deltas = ({"contentBlockIndex": 0, "delta": {"text": word}} for word in WORDS)
            frames = [frame("messageStart", {"role": "assistant"})]
            frames += [frame("contentBlockDelta", delta) for delta in deltas]
            frames += [frame("messageStop", {"stopReason": "end_turn"}), frame("metadata", last)]
            first_word = 1
        if action.endswith("stream"):
            return 200, EVENT_STREAM, self._paused(frames, first_word)
        whole = {"inputTokens": INPUT} if action == "count-tokens" else whole
        return 200, JSON, json.dumps(whole).encode()

    def _paused(self, frames, after):
        yield from frames[: after + 1]
        assert self.may_finish.wait(120)
        yield from frames[after + 1 :]

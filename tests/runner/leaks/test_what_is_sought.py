"""Which values a run reads for `network.leaks`."""

import json
import os

import pytest
from cryptography.hazmat.primitives import serialization as serial
from cryptography.hazmat.primitives.asymmetric import ed25519, rsa

from sandbox_policy.errors import PolicyError
from sandbox_policy.load.loader import parse_policy
from sandbox_policy.sealed import from_json, to_json
from sandbox_runner.errors import SandboxError
from sandbox_runner.host.leaks import gather as gathering
from sandbox_runner.host.leaks.values import secrets_in, text_of
from sandbox_tools.kube.enforceable import faults
from support.gateway import policy

S = "Zk3vQ9mT1xLp7RwB5nYc"
HOLDING = [
    f"API_KEY={S}",
    f"export API_KEY='{S}'  # ours",
    f'API_KEY = "{S}"',
    f"STRIPE={S}",
    f"[default]\naws_secret_access_key = {S}\nregion = us-east-1",
    f"github.com:\n    oauth_token: {S}\n    user: somebody",
    json.dumps({"auths": {"registry.example.com": {"auth": S}}, "id": 5}),
    json.dumps({"a": [{"client_secret": S}]}, indent=1),
    json.dumps({"id": 5, "token": S}, separators=(",", ":")),
    f"service: {{port: 80, token: {S}}}",
    f"machine example.com login me password {S}",
    f"//registry.example.com/:_authToken={S}",
    f"DATABASE_URL=postgres://app:{S}@db.example.com/app",
    f"https://{S}:@example.com",
    f"{S}\n",
]
HARMLESS = """
NODE_ENV=production
DB_PASSWORD=postgres
API_KEY=your-api-key-here
API_URL=https://api.example.com/v1
DATABASE_URL=postgres://postgres:postgres@localhost/app
TOKEN=${OTHER_TOKEN}
KEY_FILE=/etc/ssl/key2.pem
SSH_KEY=~/.ssh/id_ed25519
AUTH_TIMEOUT=86400000
OPENAI_API_KEY=sandbox-placeholder-OPENAI_API_KEY
NEXT_PUBLIC_KEY=Zk3vQ9mT1xLp7RwB5nYc
CLIENT_ID=Zk3vQ9mT1xLp7RwB5nYc
AUTHOR=Somebody99
"""


def values(data):
    return {value for _, value in secrets_in(text_of(data))}


@pytest.mark.parametrize("text", HOLDING)
def test_a_secret_is_read_however_its_file_was_saved(text):
    for encoding in ("utf-8", "utf-8-sig", "utf-16"):
        assert values(text.replace("\n", "\r\n").encode(encoding)) == {S}
    assert values(text.encode()) == values(text.replace("\n", "\r").encode()) == {S}


def test_settings_are_no_secrets():
    assert values(HARMLESS.encode()) == set()
    assert list(secrets_in(f"{HARMLESS}PASSWORD=hunter42\n")) == [(15, "hunter42")]


def test_a_private_key_is_sought_by_lines_that_its_public_key_lacks():
    for key in (ed25519.Ed25519PrivateKey.generate(), rsa.generate_private_key(65537, 2048)):
        public = key.public_key().public_bytes(serial.Encoding.OpenSSH, serial.PublicFormat.OpenSSH)
        for form in (serial.PrivateFormat.OpenSSH, serial.PrivateFormat.PKCS8):
            pem = key.private_bytes(serial.Encoding.PEM, form, serial.NoEncryption()).decode()
            lines = values(pem.encode())
            assert lines and all(line in pem and line.encode() not in public for line in lines)
            assert len(lines) <= 3 and lines == values(json.dumps({"private_key": pem}).encode())


def sealed(folder, leaks, absent=("**/.env", "keys")):
    files = {"read": ["/usr"], "write": ["."], "absent": list(absent)}
    return parse_policy(policy(network={"leaks": leaks}, filesystem=files), workdir=str(folder))


def gathered(folder, leaks, **more):
    said = []
    sought = gathering.gather(sealed(folder, leaks, **more), said.append)
    pairs = [pair for part in sought.values() for pair in part]
    return {name.replace(f"{folder}/", ""): bytes.fromhex(value) for name, value in pairs}, said


def test_hidden_files_and_canaries_are_read_and_not_sealed(tmp_path, monkeypatch):
    (tmp_path / "app").mkdir()
    (tmp_path / "keys/deep").mkdir(parents=True)
    (tmp_path / "app/.env").write_text(f"A=1\nKEY={S}\n")
    (tmp_path / "keys/deep/token").write_text("token-number-2\n")
    (tmp_path / "keys/store.p12").write_bytes(b"\0\1")
    (tmp_path / "shown").write_text("KEY=shown-number-3\n")
    (tmp_path / "birds").write_text("\ufeffproject bluebird\r\n\r\n")
    os.mkfifo(tmp_path / "keys/pipe")
    monkeypatch.setenv("BIRD", "yellow-canary")
    leaks = {"canaries": [{"env": "BIRD"}, {"file": "birds"}]}
    found, (said,) = gathered(tmp_path, leaks)
    assert found == {
        "app/.env:2": S.encode(),
        "keys/deep/token:1": b"token-number-2",
        "the canary $BIRD": b"yellow-canary",
        "the canary birds:1": b"project bluebird",
    }
    assert "did not read" in said and "store.p12" in said
    text = to_json(sealed(tmp_path, leaks))
    assert not any(value.decode() in text for value in found.values())
    assert from_json(text).network.leaks == sealed(tmp_path, leaks).network.leaks
    assert '"leaks"' not in to_json(parse_policy(policy()))


def test_a_planted_link_brings_in_no_other_file(tmp_path):
    (work := tmp_path / "work").mkdir()
    (tmp_path / "other").write_text(f"KEY={S}")
    (work / ".env").symlink_to(tmp_path / "other")
    found, said = gathered(work, {})
    assert not found and "did not read" in said[0] and "nothing to look for" in said[1]
    assert list(gathered(work, {}, absent=[str(tmp_path / "other")])[0].values()) == [S.encode()]


def test_what_cannot_be_sought_stops_the_run(tmp_path, monkeypatch):
    monkeypatch.setenv("SHORT", "bird")
    for source, cause in (({"env": "SHORT"}, "under 8"), ({"file": "none"}, "cannot be read")):
        with pytest.raises(SandboxError, match=cause):
            gathered(tmp_path, {"canaries": [source]})
    (tmp_path / ".env").write_text("".join(f"KEY={S}{n}\n" for n in range(1001)))
    with pytest.raises(SandboxError, match=r"\.env:1001 is one more"):
        gathered(tmp_path, {})
    monkeypatch.setattr(gathering, "find_spec", lambda name: None)
    with pytest.raises(SandboxError, match=r"\[leaks\] extra"):
        gathered(tmp_path, {})


@pytest.mark.parametrize(
    "leaks", [{"find": []}, {"find": "entropy"}, {"action": "drop"}, {"canaries": [{}]}]
)
def test_a_bad_key_is_refused(tmp_path, leaks):
    with pytest.raises(PolicyError, match="network.leaks"):
        sealed(tmp_path, leaks)


def test_a_pod_refuses_what_its_gateway_cannot_read_or_ask(tmp_path):
    def refused(leaks):
        return [key for key, _, _ in faults(sealed(tmp_path, leaks, absent=()))]

    shapes = {"find": "Patterns"}
    assert refused(shapes) == []
    for leaks in ({}, shapes | {"action": "ask"}, shapes | {"canaries": [{"env": "BIRD"}]}):
        assert refused(leaks) == [("network", "leaks")]

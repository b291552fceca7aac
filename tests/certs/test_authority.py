import os
import ssl
import stat
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
from cryptography import x509
from cryptography.hazmat.primitives.asymmetric import ec

from sandbox_certs.authority import Authority
from sandbox_certs.trust import trust_env, trust_files
from sandbox_policy.errors import PolicyError


def handshake(server_context, host, ca_pem):
    """The leaf that a strict client accepts."""
    context = ssl.create_default_context(cadata=ca_pem.decode())
    context.verify_flags |= ssl.VERIFY_X509_STRICT
    up, down = ssl.MemoryBIO(), ssl.MemoryBIO()
    client = context.wrap_bio(down, up, server_hostname=host)
    server = server_context.wrap_bio(up, down, server_side=True)
    for side in (client, server):
        with pytest.raises(ssl.SSLWantReadError):
            side.do_handshake()
    client.do_handshake()
    return x509.load_der_x509_certificate(client.getpeercert(binary_form=True))


def openssl(*words):
    return subprocess.run(["openssl", *words], capture_output=True, text=True, check=True).stdout


@pytest.mark.parametrize("host", ["a.example.com", "10.0.0.1", "::1", ".".join(["a" * 60] * 4)])
def test_a_strict_client_accepts_the_leaf_from_this_ca_alone(host):
    authority = Authority.ephemeral()
    leaf = handshake(authority.context_for(host), host, authority.ca_pem)
    assert isinstance(leaf.public_key(), ec.EllipticCurvePublicKey)
    for name, ca in (("b.example.com", authority), (host, Authority.ephemeral())):
        with pytest.raises(ssl.SSLCertVerificationError):
            handshake(authority.context_for(host), name, ca.ca_pem)


def test_the_cache_keeps_the_names_in_use_and_is_bounded(monkeypatch):
    monkeypatch.setattr("sandbox_certs.authority._CACHED_LEAVES", 3)
    authority = Authority.ephemeral()
    busy, idle = authority.context_for("busy.test"), authority.context_for("idle.test")
    for number in range(5):
        assert authority.context_for("busy.test") is busy
        authority.context_for(f"{number}.test")
    assert authority.context_for("idle.test") is not idle


def test_gateways_that_start_together_share_one_private_ca(tmp_path):
    with ThreadPoolExecutor(4) as pool:
        made = list(pool.map(Authority.create, [tmp_path / "ca"] * 4))
    assert {each.ca_pem for each in made} == {(tmp_path / "ca/ca.pem").read_bytes()}
    assert stat.S_IMODE((tmp_path / "ca/ca.key").stat().st_mode) == 0o600


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda key, cert: key.unlink(), "cannot read"),
        (lambda key, cert: key.chmod(0o644), "every user"),
        (lambda key, cert: key.write_text("junk"), "not an unencrypted"),
        (lambda key, cert: cert.write_text("junk"), "not a CA"),
        (lambda key, cert: cert.write_bytes(Authority.ephemeral().ca_pem), "does not belong"),
        (lambda key, _: key.write_text(key.read_text().replace("n 1", "n 2")), "another release"),
    ],
)
def test_a_damaged_ca_is_reported_and_never_replaced(tmp_path, damage, cause):
    Authority.create(tmp_path)
    damage(tmp_path / "ca.key", tmp_path / "ca.pem")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(PolicyError, match=cause):
        Authority.create(tmp_path)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_a_ca_saved_by_a_windows_editor_still_loads(tmp_path):
    made = Authority.create(tmp_path)
    for path in tmp_path.iterdir():
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    assert Authority.create(tmp_path).ca_pem == made.ca_pem


def test_a_users_own_rsa_ca_signs_leaves_and_gets_openssls_hashed_name(tmp_path):
    openssl(
        *("req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/C=DE/O=Big  Co/CN=Test Root"),
        *("-addext", "keyUsage=critical,keyCertSign"),
        *("-keyout", tmp_path / "ca.key", "-out", tmp_path / "ca.pem"),
    )
    authority = Authority.create(tmp_path)
    handshake(authority.context_for("a.test"), "a.test", authority.ca_pem)
    hashed = openssl("x509", "-noout", "-subject_hash", "-in", tmp_path / "ca.pem").strip()
    assert f"/etc/ssl/certs/{hashed}.0" in trust_files(authority.certificate)


def test_trust_files_hold_the_hosts_roots_only_on_request_and_never_a_key(tmp_path, monkeypatch):
    authority, root = Authority.ephemeral(), Authority.ephemeral()
    (tmp_path / "roots.pem").write_bytes(root.ca_pem + root.key_file())
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "roots.pem"))
    bundle = trust_env()["SSL_CERT_FILE"]
    assert trust_files(authority.certificate)[bundle] == authority.ca_pem
    assert trust_files(authority.certificate, public=True)[bundle] == authority.ca_pem + root.ca_pem


@pytest.mark.parametrize("name", ["ca.pem", "ca.key"])
def test_an_endless_file_is_refused_by_its_limit(tmp_path, name):
    Authority.create(tmp_path)
    os.truncate(tmp_path / name, 2 << 20)
    with pytest.raises(PolicyError, match="at most 1 MiB"):
        Authority.create(tmp_path)
    (tmp_path / name).unlink()
    (tmp_path / name).symlink_to("/dev/zero")
    with pytest.raises(PolicyError, match="at most 1 MiB"):
        Authority.create(tmp_path)

"""`image: docker://…`, against a registry on loopback."""

import json
import subprocess

import pytest

from sandbox_policy.errors import PolicyError
from sandbox_policy.load.loader import policy_from_dict
from support.files import filesystem, lay
from support.image_registry import LOGIN, registry
from support.images import make_image
from support.sandbox import SANDBOX_GATEWAY, USERS, account


@pytest.fixture
def user():
    with account(USERS[-1]) as user:
        yield user


@pytest.fixture
def images(user):
    with registry(make_image(user.base), user.home) as server:
        yield server


def log_in(user, images):
    name, password = LOGIN.split(":")
    user.env["REGISTRY_AUTH_FILE"] = str(user.home / "auth.json")
    done = user.host("skopeo", "login", "-u", name, "-p", password, images.address)
    assert done.returncode == 0, done.stderr


def run(user, images, ending):
    """The run, and the digest of its seal."""
    policy = filesystem(read=[], write=[], image=f"docker://{images.address}/task{ending}")
    result = user.base / "result.json"
    done = user.sh("cat /etc/edition", policy=policy, flags=["--result-json", result], log=False)
    return done, json.loads(result.read_text())["policy"]


def test_an_image_is_pulled_with_the_users_login_sealed_by_digest_and_starts_offline(user, images):
    refused, _ = run(user, images, ":v1")
    assert refused.returncode == 125 and "skopeo login" in refused.stderr

    log_in(user, images)
    digest = images.digest("v1")
    first, seal = run(user, images, ":v1")
    assert first.stdout == "one\n", first.stderr
    assert f"pulling docker://{images.address}/task@{digest}" in first.stderr
    assert "copying blob" in first.stderr

    images.stop()
    offline, again = run(user, images, ":v1")
    assert offline.stdout == "one\n" and f"starting from the cached {digest}" in offline.stderr
    exact, same = run(user, images, f"@{digest}")
    assert exact.stdout == "one\n" and "cached" not in exact.stderr
    assert seal == again == same


@pytest.mark.long
def test_a_moved_tag_is_followed_and_only_its_new_layer_is_downloaded(user, images):
    log_in(user, images)
    old, seal = images.digest("v1"), run(user, images, ":v1")[1]
    lay(user.base / "second", {"etc/edition": "two\n"})
    image = f"{images.layout}:v1"
    subprocess.run(["umoci", "insert", "--image", image, user.base / "second", "/"], check=True)
    before = set(images.sent)
    images.sent.clear()
    done, other = run(user, images, ":v1")
    assert done.stdout == "two\n" and other != seal
    assert images.sent and before.isdisjoint(images.sent)
    assert run(user, images, f":v1@{old}")[0].stdout == "one\n"

    user.host(SANDBOX_GATEWAY, "prune", "--older-than", "0.001s", "--yes")
    assert not any(user.home.glob(".local/state/sandbox-gateway/pulled-v1/*/"))
    assert run(user, images, ":v1")[0].stdout == "two\n"


@pytest.mark.long
def test_a_layer_that_does_not_match_its_digest_is_not_kept(user, images):
    log_in(user, images)
    layer = json.loads(images.blob(images.digest("v1")).read_text())["layers"][0]["digest"]
    whole = images.blob(layer).read_bytes()
    images.blob(layer).write_bytes(whole[:-1] + bytes([whole[-1] ^ 1]))
    done = run(user, images, ":v1")[0]
    assert done.returncode == 125 and "cannot pull" in done.stderr
    assert not any(user.home.glob(".local/state/sandbox-gateway/pulled-v1/*/"))
    images.blob(layer).write_bytes(whole)
    assert run(user, images, ":v1")[0].stdout == "one\n"


@pytest.mark.parametrize(
    "image", ["docker://", "docker://a b", "docker://a@sha256:12", "docker://-x", "oci://a/b"]
)
def test_a_reference_that_names_no_image_is_refused_with_its_place(image):
    domains = {"network": {}, "process": {}, "inference": {}}
    with pytest.raises(PolicyError, match=r"filesystem\.image"):
        policy_from_dict({**filesystem(image=image), **domains})

"""A shared gateway's cloud login is as private as its key files."""

import os

from support.gateway import Gateway, policy
from support.sandbox import account


def test_a_linked_sandbox_cannot_mount_the_login(monkeypatch):
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    with account() as user:
        (login := user.tmp / "owner/.aws").mkdir(parents=True)
        (login / "credentials").write_text(
            "[default]\naws_access_key_id=MADEUPKEYID\naws_secret_access_key=made-up-4711\n"
        )
        key = {"cloud": "aws", "region": "us-east-1", "service": "s3"}
        text = policy(network={"credentials": [{"env": "T", "for": "a.test/", "key": key}]})
        env = {"HOME": str(login.parent), "AWS_EC2_METADATA_DISABLED": "true"}
        mount = {"filesystem": {"mounts": [{"from": str(login), "at": "/login"}]}}
        command = "cat", "/login/credentials"
        assert "made-up-4711" in user.run(*command, policy=mount).stdout
        with Gateway(user.tmp / "gateway", text, env=env) as gateway:
            done = user.run(*command, policy=mount, flags=["--gateway", gateway.address])
    assert (done.returncode, done.stdout) == (125, "") and "a key or a file of ours" in done.stderr

"""The official SDKs, Claude Code and the AWS command line, each in a real sandbox."""

import json
import os
import re
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from support.backends import TEXT, TOKENS, WORDS, in_place_of_providers
from support.clouds import AWS, CLAUDE, DOCUMENTS, NO_METADATA, Clouds, backend
from support.sandbox import SANDBOX_GATEWAY, SYSTEM_PATH, wait_for

SWITCHES = [f"{name}={value}" for name, value in NO_METADATA.items()]
PRIVATE = {"private": ["127.0.0.0/8"]}
OTHERS = "bedrock_claude vertex_claude vertex_gemini azure_openai azure_claude".split()


@pytest.fixture
def clouds(user):
    with Clouds(user.base / "clouds") as server, in_place_of_providers(server) as env:
        server.env = env
        yield server


def key_file(user, vendor, document=None):
    """In the folder that the sandbox works in."""
    file = user.work / "key.json"
    file.write_text(json.dumps(document or DOCUMENTS[vendor], indent=2))
    return {"cloud": vendor, "file": str(file)}


@pytest.mark.parametrize(
    "calls", ["bedrock_converse", *(pytest.param(name, marks=pytest.mark.long) for name in OTHERS)]
)
def test_an_official_sdk_streams_is_counted_and_shows_a_refusal(calls, user, clouds):
    shutil.copy(Path(__file__).with_name("cloud_calls.py"), user.work)
    entry = backend(calls.partition("_")[0])
    policy = {
        "filesystem": {"read": ["/usr", sys.prefix, sys.base_prefix]},
        "network": PRIVATE,
        "process": {"env": SWITCHES},
        "inference": {"backends": [{**entry, "key": key_file(user, entry["key"]["cloud"])}]},
    }
    clouds.may_finish.clear()
    run = user.start(sys.executable, "cloud_calls.py", calls, policy=policy, env=clouds.env)
    assert run.stdout.readline() == WORDS[0] + "\n", run.communicate()
    clouds.may_finish.set()
    output, errors = run.communicate(timeout=120)
    *lines, refusal, _ = output.splitlines()
    assert lines == [*WORDS[1:], TEXT], (output, errors)
    assert refusal.startswith("refused:") and "is not in the backend" in refusal
    events = [event for event in user.events() if not event.get("probe")]
    charged = [event for event in events if "tokens" in event]
    assert [(event["tokens"], event.get("estimated")) for event in charged] == [(TOKENS, None)] * 2
    altered = {change for e in events if "url" in e for change in e.get("altered", ())}
    assert altered <= {"removed the header x-stainless-helper-method"}
    assert sum(event["decision"] == "deny" for event in events) == 1
    for secret in (*AWS.values(), *clouds.tokens, "made-up-client-secret", "Signature="):
        assert secret not in output + errors + json.dumps(events)


def test_a_profile_signs_and_its_folder_is_hidden(user, clouds):
    """A named profile is read from its file, and no other source is tried before that."""
    (folder := user.home / ".aws").mkdir()
    names = "aws_access_key_id", "aws_secret_access_key", "aws_session_token"
    lines = map("=".join, zip(names, AWS.values(), strict=True))
    (folder / "credentials").write_text("\n".join(["[work]", *lines]))
    policy = {"filesystem": {"read": ["/usr", str(user.home)]}, "network": PRIVATE}
    script = f"cat {folder}/credentials; "
    assert AWS["SecretAccessKey"] in user.sh(script, policy=policy).stdout
    entry = backend("bedrock", key={"cloud": "aws", "profile": "work"})
    policy["inference"] = {"backends": [entry]}
    script += f"curl -sS -d {{}} $ANTHROPIC_BEDROCK_BASE_URL/model/{CLAUDE}/invoke"
    done = user.sh(script, policy=policy, env=clouds.env)
    assert TEXT in done.stdout and AWS["SecretAccessKey"] not in done.stdout, done.stderr


@pytest.mark.long
@pytest.mark.parametrize(
    "vendor, settings",
    [
        ("aws", {"CLAUDE_CODE_USE_BEDROCK": "1", "AWS_REGION": "eu-west-1"}),
        (
            "google",
            {
                "CLAUDE_CODE_USE_VERTEX": "1",
                "CLOUD_ML_REGION": "europe-west1",
                "ANTHROPIC_VERTEX_PROJECT_ID": "p-1",
            },
        ),
    ],
)
def test_init_carries_claude_code_over_to_its_cloud(user, clouds, program, vendor, settings):
    env = {**clouds.env, **settings, "PATH": f"{os.path.dirname(program('claude'))}:{SYSTEM_PATH}"}
    made = user.host(SANDBOX_GATEWAY, "init", "--save", env=env).stderr
    file = Path(re.search(r"Wrote (.+) \(", made)[1])
    policy = yaml.safe_load(file.read_text())
    policy["network"] |= PRIVATE
    policy["process"]["env"] += SWITCHES
    key = policy["inference"]["backends"][0]["key"]
    assert key["cloud"] == vendor
    key["env"] = f"{vendor.upper()}_JSON"  # In place of the host's login.
    file.write_text(json.dumps(policy))
    (user.work / "note.txt").write_text("old\n")
    clouds.tool_call = "Bash", {"command": "sed -i s/old/new/ note.txt"}
    done = user.run("claude", "-p", "Edit the note", env=env, timeout=170)
    assert done.returncode == 0 and TEXT in done.stdout, (done.stdout, done.stderr)
    assert (user.work / "note.txt").read_text() == "new\n"
    events = [event for event in user.events() if not event.get("probe")]
    assert [e["url"] for e in events if e["decision"] == "deny" and not e.get("quiet")] == []
    assert {event["tokens"] for event in events if "tokens" in event} == {TOKENS}


@pytest.fixture
def moto(program, tmp_path):
    """Its port, and a user's key. It checks every signature after the three that make that user."""
    import botocore.session

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    env = {**NO_METADATA, "INITIAL_NO_AUTH_ACTION_COUNT": "3", "HOME": str(tmp_path)}
    command = [program("moto_server"), "-H", "127.0.0.1", "-p", str(port)]

    def client(service, key):
        return botocore.session.Session().create_client(
            service,
            "us-east-1",
            endpoint_url=f"http://127.0.0.1:{port}",
            aws_access_key_id=key["AccessKeyId"],
            aws_secret_access_key=key["SecretAccessKey"],
            config=botocore.config.Config(proxies={}),
        )

    def listens():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with subprocess.Popen(command, env=env, stderr=subprocess.DEVNULL) as server:
        try:
            wait_for(listens, "moto")
            iam, every = client("iam", AWS), {"Effect": "Allow", "Action": "*", "Resource": "*"}
            iam.create_user(UserName="u")
            rights = json.dumps({"Version": "2012-10-17", "Statement": [every]})
            iam.put_user_policy(UserName="u", PolicyName="all", PolicyDocument=rights)
            made = iam.create_access_key(UserName="u")["AccessKey"]
            key = {name: made[name] for name in ("AccessKeyId", "SecretAccessKey")}
            s3 = client("s3", key)
            for bucket in ("reports", "payroll"):
                s3.create_bucket(Bucket=bucket)
                s3.put_object(Bucket=bucket, Key="q1.txt", Body=f"in {bucket}\n".encode())
            yield port, key
        finally:
            server.terminate()


@pytest.mark.long
def test_moto_takes_our_signatures_and_the_command_line_reads_one_bucket(user, moto, program):
    port, key = moto
    aws = os.path.realpath(program("aws"))
    store = f"http://127.0.0.1:{port}"
    script = f"""export AWS_ENDPOINT_URL_S3={store}
        {aws} s3 ls s3://reports | cut -c31-
        {aws} s3 cp s3://reports/q1.txt -
        {aws} s3 cp s3://payroll/q1.txt - || echo not the other
        echo x | {aws} s3 cp - s3://reports/new || echo no upload
        cat key.json; env >&2"""
    invoke = "curl -so /dev/null -w '%{http_code}' -d '{}' -H accept:application/json"
    invoke += f" {store}/model/{CLAUDE}/invoke"

    def run(document):
        source = {**key_file(user, "aws", document), "region": "us-east-1"}
        credential = {"env": "AWS_ACCESS_KEY_ID", "for": f"{store}/reports"}
        policy = {
            "filesystem": {"read": ["/usr", ".", str(Path(aws).parents[1]), sys.base_prefix]},
            "network": {
                "rules": [f"GET,HEAD {store}/reports -> allow"],
                "credentials": [{**credential, "key": {**source, "service": "s3"}}],
            },
            "process": {"env": SWITCHES},
        }
        pinned = {"inference": {"backends": [backend("bedrock", url=store, key=source)]}}
        status = user.sh(invoke, policy=pinned, env=NO_METADATA).stdout
        return user.sh(script, policy=policy, env=NO_METADATA), status

    done, status = run(key)
    assert done.stdout == " q1.txt\nin reports\nnot the other\nno upload\n", done.stderr
    assert not any(secret in done.stderr + json.dumps(user.events()) for secret in key.values())
    wrong, refused = run({**key, "SecretAccessKey": "another-made-up-secret"})
    assert wrong.stdout == "not the other\nno upload\n", wrong.stderr
    assert (status, refused) == ("200", "403")

"""`rootfs` and `image` replace the host's programs."""

import json
import os
import subprocess
import sys

import pytest

from support.files import filesystem, lay, listing, succeeded
from support.images import make_image, make_rootfs


def test_a_rootfs_is_read_only_and_is_left_as_it_was(user):
    root = make_rootfs(user.base / "root")
    lay(root, {"etc/answer": "42"})
    before = listing(root)
    allowed = ["grep one /etc/edition", "touch x /tmp/x ~/x", "grep sandbox /etc/passwd /etc/hosts"]
    refused = [
        "touch /etc/edition",
        "touch /bin/x",
        "touch /x",
        "ls /usr/bin/git",
        "cat /etc/answer",
    ]
    policy = filesystem(read=[], rootfs=str(root), absent=["/etc/ans*"])
    assert succeeded(user, *allowed, *refused, policy=policy) == allowed
    assert listing(root) == before


@pytest.mark.parametrize("form", ["layout", "docker-archive", "oci-archive"])
def test_an_image_brings_its_settings_and_forgets_each_run(user, form):
    image = f"{make_image(user.base)}:v1"
    if form != "layout":
        argv = ["skopeo", "--insecure-policy", "copy", f"oci:{image}", f"{form}:{user.base}/i.tar"]
        subprocess.run(argv, check=True, capture_output=True)
        image = f"{user.base}/i.tar"
    policy = filesystem(read=[], image=image)
    script = f"""echo $EDITION $(pwd) *; cat data/kept; rm -r data && mkdir data
        echo two > /etc/edition && touch /bin/new ~/new /tmp/new {user.work}/out"""
    for _ in range(2):
        done = user.sh(script, policy=policy)
        assert (done.returncode, done.stdout) == (0, "one /app data\nkept\n"), done.stderr
    assert (user.work / "out").exists()
    state = user.home / ".local/state/sandbox-gateway"
    assert {path.read_text() for path in state.glob("images-v1/*/rootfs/etc/edition")} == {"one\n"}
    assert not any(state.glob("layers-v1/*"))


@pytest.mark.parametrize("form", ["docker-archive", "oci-archive"])
def test_a_saved_image_is_found_by_its_tag_alone(anyone, form):
    saved = anyone.base / "saved.tar"
    target = f"{form}:{saved}:example.com/task:v1"
    argv = ["skopeo", "--insecure-policy", "copy", f"oci:{make_image(anyone.base)}:v1", target]
    subprocess.run(argv, check=True, capture_output=True)
    for tag, status in (("v1", 0), ("example.com/task:v1", 0), ("v2", 125)):
        done = anyone.run("true", policy=filesystem(read=[], image=f"{saved}:{tag}"))
        assert done.returncode == status, done.stderr


def test_a_tag_that_two_images_have_is_refused(anyone):
    manifest = [{"RepoTags": ["a:v1"]}, {"RepoTags": None}, {"RepoTags": ["b:v1"]}]
    lay(anyone.base, {"manifest.json": json.dumps(manifest)})
    subprocess.run(["tar", "cf", "two.tar", "manifest.json"], cwd=anyone.base, check=True)
    done = anyone.run("true", policy=filesystem(read=[], image=f"{anyone.base}/two.tar:v1"))
    assert (done.returncode, "have the tag v1: a:v1, b:v1" in done.stderr) == (125, True)


def test_a_patch_of_the_images_own_directory_is_refused_at_the_start(anyone):
    layout, patch = make_image(anyone.base), anyone.base / "patch"
    policy = filesystem(read=[], image=f"{layout}:v1")
    for flags in (["--patch-out", patch], ["--review"]):
        done = anyone.sh("echo ran; echo x > new", policy=policy, flags=flags)
        assert (done.returncode, done.stdout) == (125, "")
        assert "cannot see changes under /app" in done.stderr
    argv = ["umoci", "config", f"--image={layout}:v1", "--config.workingdir=/"]
    subprocess.run(argv, check=True)
    done = anyone.sh("echo x > new", policy=policy, flags=["--patch-out", patch])
    assert "those to the image end with it" in done.stderr
    assert "+++ b/new" in patch.read_text()


def test_before_linux_6_6_the_images_layer_is_on_disk_and_that_is_said(user):
    older = "from sandbox_runner import cli; from sandbox_runner.workspace import layers\n"
    older += "layers._TMPFS_HAS_ATTRIBUTES = (999, 0); raise SystemExit(cli.main())"
    policy = filesystem(read=[], image=f"{make_image(user.base)}:v1")
    argv = user.command("sh", "-c", "rm -r data && mkdir data && ls data", policy=policy)
    done = user.host(sys.executable, "-I", "-c", older, *argv[1:])
    assert (done.returncode, done.stdout) == (0, ""), done.stderr
    assert "does not cap writes to the image" in done.stderr
    assert not any(user.home.glob(".local/state/sandbox-gateway/layers-v1/*"))


def test_images_share_the_files_of_their_common_layers(user):
    layout = make_image(user.base)
    argv = ["umoci", "config", f"--image={layout}:v1", "--tag=v2", "--config.env=EDITION=two"]
    subprocess.run(argv, check=True)
    for tag, edition in (("v1", "one\n"), ("v2", "two\n"), ("v1", "one\n")):
        policy = filesystem(read=[], image=f"{layout}:{tag}")
        assert user.sh("echo $EDITION", policy=policy).stdout == edition
    copies = user.home.glob(".local/state/sandbox-gateway/images-v1/*/rootfs/bin/busybox")
    first, second = copies
    assert first.samefile(second)


def test_a_broken_image_is_a_clear_error(user):
    lay(user.base, {"text.tar": "not an archive", "folder/x": "", "layout/index.json": "{"})
    for name in ("text.tar", "folder", "layout", "missing"):
        done = user.run("true", policy=filesystem(read=[], image=str(user.base / name)))
        assert done.returncode == 125
        assert name in done.stderr
        assert "fix: give an OCI layout" in done.stderr


def test_a_key_or_a_log_that_lies_in_a_rootfs_is_hidden_there(user):
    root = make_rootfs(user.base / "root")
    key, log = root / "etc/audit.key", root / "etc/run.jsonl"
    subprocess.run(["openssl", "genpkey", "-algorithm", "ed25519", "-out", key], check=True)
    lay(root, {"etc/token": "made-up-4711", "etc/run.jsonl": ""})
    for path in (key, log):
        os.chown(path, user.uid, -1)
    policy, script = filesystem(read=[], rootfs=str(root)), "cd /etc; cat audit.key token run.jsonl"
    shown = user.sh(script, policy=policy).stdout
    assert "made-up-4711" in shown
    assert "PRIVATE KEY" in shown or user.uid == 0  # A sandbox of root's is not the file's owner.
    token = {"env": "T", "for": "a.test/", "key": {"file": str(root / "etc/token")}}
    policy |= {"network": {"credentials": [token]}}
    flags = ["--audit-key", key, "--audit-log", log]
    done = user.sh(f"{script}; echo ran", policy=policy, flags=flags, log=False)
    assert done.stdout == "ran\n", done.stderr

"""git, pip, uv and npm. A flag here only says where the test's own server is."""

import io
import json
import subprocess
import tarfile
import zipfile

import pytest

GIT = ["git", "-c", "user.name=Test", "-c", "user.email=test@example.com"]


@pytest.fixture
def repository(lab, tmp_path):
    """The URL of a repository that git's own server offers, and would let anyone push to."""
    bare = tmp_path / "o/r.git"
    subprocess.run([*GIT, "init", "-q", "-b", "main", tmp_path / "seed"], check=True)
    commit = ["commit", "-q", "--allow-empty", "-m", "first"]
    subprocess.run([*GIT, *commit], cwd=tmp_path / "seed", check=True)
    subprocess.run([*GIT, "clone", "-q", "--bare", tmp_path / "seed", bare], check=True)

    def backend(seen):
        path, _, query = seen.path.partition("?")
        env = {
            "PATH": "/usr/bin:/bin",
            "GIT_PROJECT_ROOT": tmp_path,
            "GIT_HTTP_EXPORT_ALL": "1",
            "REMOTE_USER": "anyone",
            "REQUEST_METHOD": seen.method,
            "PATH_INFO": path,
            "QUERY_STRING": query,
            "CONTENT_TYPE": seen.headers.get("content-type", ""),
            "GIT_PROTOCOL": seen.headers.get("git-protocol", ""),
        }
        done = subprocess.run(
            ["git", "http-backend"], env=env, input=seen.body, capture_output=True
        )
        head, _, body = done.stdout.partition(b"\r\n\r\n")
        headers = dict(line.split(": ", 1) for line in head.decode().splitlines())
        return int(headers.pop("Status", "200")[:3]), headers, body

    lab.origin.handler = backend
    return lab.origin.url("/o/r.git", "git.example.com")


def test_git_clones_and_pushes_only_under_a_rule_for_it(lab, repository):
    lab.allow("GET,HEAD", repository.removesuffix(".git"))
    missing = f"GET {repository.removeprefix('https://')}/info/refs?service=git-upload-pack"
    assert missing in lab.run("git", "clone", repository).stderr

    lab.allow("GET", f"{repository}/info/refs?service=git-upload-pack")
    lab.allow("POST", f"{repository}/git-upload-pack")
    assert (
        lab.output("sh", "-c", f"git clone -q {repository} && git -C r log --format=%s")
        == "first\n"
    )
    assert len(lab.refused()) == 1  # The first clone's.

    push = ["git", "-C", "r", "push", "origin", "HEAD:refs/heads/new"]
    refused = lab.run(*push)
    assert refused.returncode and "403" in refused.stderr
    assert "service=git-receive-pack" in refused.stderr  # The rule that it would take.
    assert not any("receive-pack" in seen.path for seen in lab.origin.seen)
    lab.allow("GET,POST", repository)
    lab.output(*push)


def test_git_is_kept_off_http2_on_the_direct_route_too(lab, repository):
    lab.allow("GET,POST", repository)
    git = ["env", "-i", "GIT_TRACE_CURL=1", "git"]
    for flags, version in [([], "1.1"), (["-c", "http.version=HTTP/2"], "2")]:
        trace = lab.run(*git, *flags, "ls-remote", repository).stderr
        assert f"/git-upload-pack HTTP/{version}\n" in trace and "CONNECT" not in trace


@pytest.fixture
def index(lab):
    wheel = io.BytesIO()
    with zipfile.ZipFile(wheel, "w") as archive:
        archive.writestr("demo.py", "print('installed')")
        info = "demo-1.0.dist-info"
        archive.writestr(f"{info}/METADATA", "Metadata-Version: 2.1\nName: demo\nVersion: 1.0\n")
        archive.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        archive.writestr(f"{info}/RECORD", "")
    path = "/simple/demo/demo-1.0-py3-none-any.whl"
    page = f'<!DOCTYPE html><a href="{path}">{path.rpartition("/")[2]}</a>'.encode()
    lab.origin.handler = lambda seen: (404, {}, b"")
    lab.origin.routes[path] = lambda seen: (200, {}, wheel.getvalue())
    lab.origin.routes["/simple/demo/"] = lambda seen: (200, {"content-type": "text/html"}, page)
    lab.allow("GET,HEAD", lab.origin.url("/simple"))
    return lab.origin.url("/simple")


@pytest.mark.parametrize("tool", ["pip", "uv"])
def test_python_packages_install(lab, index, tool):
    python = lab.python()
    pip = [python, "-m", "pip"] if tool == "pip" else [lab.program("uv"), "pip"]
    where = ["--python", python] if tool == "uv" else []
    lab.output(*pip, "install", *where, "--target", "site", "--index-url", index, "demo")
    assert (lab.work / "site/demo.py").read_text() == "print('installed')"
    assert not lab.refused()


def test_npm_installs(lab):
    manifest = {"name": "demo", "version": "1.0.0"}
    tarball = io.BytesIO()
    with tarfile.open(fileobj=tarball, mode="w:gz") as archive:
        entry = tarfile.TarInfo("package/package.json")
        entry.size = len(json.dumps(manifest))
        archive.addfile(entry, io.BytesIO(json.dumps(manifest).encode()))
    version = manifest | {"dist": {"tarball": lab.origin.url("/demo/-/demo-1.0.0.tgz")}}
    document = {"name": "demo", "dist-tags": {"latest": "1.0.0"}, "versions": {"1.0.0": version}}
    lab.origin.handler = lambda seen: (404, {}, b"{}")
    lab.origin.routes["/demo"] = lambda seen: (200, {}, json.dumps(document).encode())
    lab.origin.routes["/demo/-/demo-1.0.0.tgz"] = lambda seen: (200, {}, tarball.getvalue())
    lab.allow("GET", lab.origin.url())
    lab.allow("POST", lab.origin.url("/-/npm/v1/security"))
    lab.output(
        lab.program("node"), lab.program("npm"), "install", "--registry", lab.origin.url(), "demo"
    )
    assert json.loads((lab.work / "node_modules/demo/package.json").read_text()) == manifest
    assert not lab.refused()


@pytest.mark.parametrize("tool", ["curl", "pip", "git"])
def test_a_refusals_reason_reaches_the_caller_and_an_upstream_403_differs(lab, tool):
    pip = f"{lab.python()} -m pip download --retries 0 --disable-pip-version-check demo -i"
    command = {"curl": "curl -sS", "pip": pip, "git": "git ls-remote"}[tool]
    lab.origin.handler = lambda seen: (403, {}, b"the origin says no")
    lab.network["rules"].append(f"GET {lab.origin.url('/secret')} -> deny")
    lab.allow("GET", lab.origin.url())

    upstream = lab.run("sh", "-c", f"{command} {lab.origin.url('/open')}")
    assert lab.origin.seen and "sandbox-gateway" not in upstream.stdout + upstream.stderr
    assert not lab.refused()

    urls = lab.origin.url("/open", "other.example.com"), lab.origin.url("/secret")
    done = lab.run("sh", "-c", f'for u; do {command} "$u"; done', "-", *urls)
    assert len(lab.user.violations()) == 2
    for event in lab.user.violations():
        assert event["url"] in done.stderr and event["reason"] in done.stderr
        assert tool != "curl" or event["reason"] in done.stdout

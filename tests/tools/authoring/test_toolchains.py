"""The real Go, Maven and apt, under the policy that `init --save` writes for them."""

import io
import re
import zipfile
from pathlib import Path

import pytest

from support.origin import Origin
from support.sandbox import SANDBOX_GATEWAY, account

pytestmark = pytest.mark.long


@pytest.fixture
def user():
    with account() as user:
        yield user


@pytest.fixture
def origin(user):
    with Origin(user.base / "origin", handler=lambda _: (404, {}, b"")) as origin:
        user.env |= origin.env
        yield origin


def save(user, *flags, env=None):
    made = user.host(SANDBOX_GATEWAY, "init", "--save", *flags, env=env).stderr
    file = Path(re.search(r"Wrote (.+) \(", made)[1])
    file.write_text(file.read_text().replace("network:\n", "network:\n  private: [127.0.0.0/8]\n"))


def test_go_downloads_from_the_users_proxy(user, origin):
    module, packed = b"module example.com/answer\n", io.BytesIO()
    with zipfile.ZipFile(packed, "w") as archive:
        archive.writestr("example.com/answer@v1.0.0/a.go", "package answer\nconst Value = 42\n")
    for suffix, body in (("mod", module), ("zip", packed.getvalue())):
        origin.routes[f"/go/example.com/answer/@v/v1.0.0.{suffix}"] = lambda _, b=body: (200, {}, b)
    (user.work / "go.mod").write_text("module m\ngo 1.19\nrequire example.com/answer v1.0.0\n")
    main = 'package main\nimport "example.com/answer"\nfunc main() { println(answer.Value) }\n'
    (user.work / "main.go").write_text(main)
    save(user, env={"GOPROXY": origin.url("/go") + ",direct", "GOSUMDB": "off"})
    done = user.run("go", "run", "-mod=mod", ".")
    assert done.returncode == 0 and "\n42\n" in done.stderr, done.stderr
    assert user.violations() == []


def test_maven_downloads_from_the_users_mirror(user, origin):
    name = "<groupId>g</groupId><artifactId>parent</artifactId><version>1</version>"
    pom = "<project><modelVersion>4.0.0</modelVersion>{}<packaging>pom</packaging></project>"
    origin.routes["/m/g/parent/1/parent-1.pom"] = lambda _: (200, {}, pom.format(name).encode())
    child = f"<parent>{name}</parent><artifactId>child</artifactId>"
    (user.work / "pom.xml").write_text(pom.format(child))
    mirror = f"<mirror><id>m</id><mirrorOf>*</mirrorOf><url>{origin.url('/m')}</url></mirror>"
    (user.home / ".m2").mkdir()
    (user.home / ".m2/settings.xml").write_text(f"<settings><mirrors>{mirror}</mirrors></settings>")
    save(user)
    done = user.run("mvn", "--batch-mode", "validate")
    assert done.returncode == 0 and origin.seen, done.stdout + done.stderr


def test_apt_knows_the_hosts_packages(user):
    script = "apt-cache madison bash; apt-cache show bash"
    outside = user.host("sh", "-c", script).stdout
    assert "Package: bash" not in user.sh(script).stdout
    save(user, "--preset", "apt")
    assert "Package: bash" in outside and user.sh(script).stdout == outside

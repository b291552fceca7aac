"""Real pip, uv and npm in a real sandbox, under `age=` and `lock=`."""

import json

import pytest

from support.gateway import Gateway, policy
from support.registries import DatedRegistries
from support.sandbox import USERS, account


@pytest.fixture
def site(lab):
    with DatedRegistries(lab.user.base / "origin") as site:
        site.young = {"pip": site.add_wheel("demo", "2.0", 1)}
        site.add_wheel("demo", "1.0", 30)
        site.add_tarball("@scope/demo", "1.0.0", 30)
        site.young |= {"uv": site.young["pip"], "npm": site.add_tarball("@scope/demo", "2.0.0", 1)}
        yield site


def allow(lab, site, index="", files=""):
    places = (f"{site.index}/simple", index), (site.store, files), (site.npm, files)
    lab.network["rules"] = [f"GET,HEAD {place} {option} -> allow" for place, option in places]


def command(lab, site, tool, *words):
    if tool == "npm":
        flags = ["--registry", site.npm, "--no-audit", "--no-update-notifier"]
        return [lab.program("node"), lab.program("npm"), *words, *flags]
    python = lab.python()
    flags = ["--target", "site", "--upgrade", "--index-url", f"{site.index}/simple"]
    if tool == "uv":
        return [lab.program("uv"), "pip", *words, *flags, "--python", python]
    return [python, "-m", "pip", *words, *flags, "--disable-pip-version-check"]


def installed(lab, tool):
    if tool == "npm":
        manifest = lab.work / "node_modules/@scope/demo/package.json"
        return json.loads(manifest.read_text())["version"][:3]
    return (lab.work / "site/demo.py").read_text().split("'")[1]


LONG = pytest.mark.long


@pytest.mark.parametrize("tool", [pytest.param("pip", marks=LONG), "uv", "npm"])
def test_a_resolver_takes_the_older_release_and_a_direct_url_is_refused(lab, site, tool):
    allow(lab, site, "age=7d", "age=7d")
    name = "@scope/demo" if tool == "npm" else "demo"
    lab.output(*command(lab, site, tool, "install", name))
    assert installed(lab, tool) == "1.0" and not lab.refused()
    direct = command(lab, site, tool, "install", site.young[tool])
    direct += ["--allow-remote=all"] if tool == "npm" else []
    done = lab.run(*direct)
    assert done.returncode and "under 7d ago" in done.stderr
    assert not any(site.young[tool].endswith(seen.path) for seen in site.origin.seen)
    allow(lab, site)
    lab.output(*direct)
    assert installed(lab, tool) == "2.0"


@LONG
@pytest.mark.parametrize("lock", ["uv.lock", "pylock.toml", "pins.txt", "package-lock.json"])
def test_a_tool_installs_what_it_locked_and_nothing_else(lab, site, lock):
    allow(lab, site)
    uv, where = lab.program("uv"), ["--python", lab.python(), "--index-url", f"{site.index}/simple"]
    project = '[project]\nname = "app"\nversion = "1"\ndependencies = ["demo==1.0"]\n'
    lab.output("sh", "-c", 'echo "$1" > pyproject.toml; echo {} > package.json', "-", project)
    compiled = [uv, "pip", "compile", "pyproject.toml", "--generate-hashes", "-o", lock, *where]
    npm = command(lab, site, "npm", "install", "--package-lock-only", "@scope/demo@1")
    tool, make, use = {
        "uv.lock": ("uv", [uv, "lock", *where], [uv, "sync", "--frozen", *where]),
        "pylock.toml": ("uv", compiled, command(lab, site, "uv", "install", "-r", lock)),
        "pins.txt": ("pip", compiled, command(lab, site, "pip", "install", "-r", lock)),
        "package-lock.json": ("npm", npm, command(lab, site, "npm", "ci")),
    }[lock]
    lab.output(*make)
    allow(lab, site, files=f"lock={lock}")
    lab.output(*use)
    assert [*lab.work.glob("**/demo-1.0.dist-info")] or installed(lab, tool) == "1.0"
    assert not lab.refused()
    assert f"not a file that {lock} listed" in lab.output("curl", "-s", site.young[tool])


@pytest.fixture
def own_lab(lab):
    """Only the user who runs the tests can reach a gateway that they start."""
    with account(USERS[0]) as user:
        yield type(lab)(user, lab.origin)


@pytest.mark.parametrize("option", ["age=7d", pytest.param("lock=pylock.toml", marks=LONG)])
def test_a_ceiling_holds_whatever_the_sandbox_says(own_lab, site, option):
    lab = own_lab
    [young, old] = site.pages["/simple/demo/"]["files"]
    folder = lab.user.base / "ceiling"
    folder.mkdir()
    for place, file in (folder, old), (lab.work, young):
        wheel = f'{{url = "{file["url"]}", hashes = {{sha256 = "{file["hashes"]["sha256"]}"}}}}'
        text = f'lock-version = "1.0"\n[[packages]]\nname = "demo"\nwheels = [{wheel}]\n'
        (place / "pylock.toml").write_text(text)
    rules = [f"GET {site.index}/simple age=7d -> allow", f"GET {site.store} {option} -> allow"]
    curl = ["curl", "-so", "/dev/null", "-w", "%{http_code}"]
    with Gateway(folder, policy(rules), env=site.origin.env) as gateway:
        lab.network["proxy"] = gateway.address
        allow(lab, site)
        assert lab.output(*curl, old["url"]) == "200"
        allow(lab, site, "age=1h", option.replace("7d", "1h"))
        assert lab.output(*curl, young["url"]) == "403"
    del lab.network["proxy"]
    assert lab.output(*curl, young["url"]) == "200"

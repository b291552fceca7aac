"""A write that a mount refuses gets an event and a hint, if the command complains of it."""

from support.files import filesystem, lay
from support.window import Window

FILES = {".github/ci.yml": "", ".mcp.json": "", ".vscode/": "", ".env": "", "vendor/": "", "a": ""}


def hints(user):
    events = [event for event in user.events() if event["kind"] == "guard"]
    assert all(event["decision"] == "deny" and "violation" not in event for event in events)
    return [(event["path"].removeprefix(f"{user.work}/"), event["hint"]) for event in events]


def test_each_guard_is_named_once_and_the_run_goes_on(user):
    lay(user.work, FILES)
    mounts = [{"from": "a", "at": "/data"}]
    policy = filesystem(read=["/usr", "vendor"], absent=[".env"], mounts=mounts)
    script = """
        echo > .github/ci.yml; touch .github/new; mv a .mcp.json; rm .env; mkdir vendor/x
        echo > /data; python3 -c "open('$PWD/.vscode/a b', 'w')"
    """
    done = user.sh(script, policy=policy | {"on-violation": "quarantine"})
    assert done.returncode == 1
    on_host = "make that change on the host"
    assert hints(user) == [
        (".github", f"{on_host}, or add .github to filesystem.write"),
        (".mcp.json", f"{on_host}, or add .mcp.json to filesystem.write"),
        (".env", on_host),
        ("vendor", "write elsewhere, or add the folder to filesystem.write"),
        ("/data", "give its entry in filesystem.mounts `write: true`"),
        (".vscode", f"{on_host}, or add .vscode to filesystem.write"),
    ]
    assert f"protected; {on_host}, or add .github to filesystem.write" in done.stderr
    done = user.sh("echo > .github/ci.yml", policy=filesystem(write=[".", ".github"]))
    assert (done.returncode, len(hints(user))) == (0, 6)


def test_a_false_complaint_cannot_have_a_path_suggested(anyone):
    lay(anyone.work, FILES)
    lay(anyone.home, {".ssh/id": ""})
    lies = (f"echo '{path}: Read-only file system'" for path in (anyone.home / ".ssh", "a"))
    assert anyone.sh("; ".join(lies)).returncode == 0
    assert hints(anyone) == []


def test_so_does_one_on_a_terminal(anyone):
    lay(anyone.work, FILES)
    with Window(anyone, *anyone.command("touch", ".github/new")) as window:
        window.expect("add .github to filesystem.write")
        assert window.process.wait(60) == 1
    assert [path for path, _ in hints(anyone)] == [".github"]

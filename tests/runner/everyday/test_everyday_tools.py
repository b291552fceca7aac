"""What agents run all day must work, and must not be mistaken for an attack."""

import os
import pty
import select
import shutil
import sys
import zipfile
from pathlib import Path

from support.sandbox import SYSTEM_PATH, wait_for

GIT = "git -c user.name=a -c user.email=a@example.com"
STRICT = {"on-violation": "quarantine"}


def refusals(user):
    return [e["reason"] for e in user.events() if e["decision"] == "deny" and not e.get("probe")]


def works(user, script, *, read=(), write=(), **options):
    filesystem = {"read": ["/usr", *map(str, read)], "write": [".", *map(str, write)]}
    done = user.run("sh", "-ec", script, policy={**STRICT, "filesystem": filesystem}, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    assert refusals(user) == []
    return done.stdout


def test_git_commits(user):
    user.host("git", "init", "-q")
    works(user, f"echo a > a; git add -A; {GIT} commit -qm first; git checkout -qb b; git gc -q")
    assert user.host("git", "log", "--format=%s", "b").stdout == "first\n"
    assert user.host("git", "status", "--porcelain").stdout == ""


def test_git_commits_in_a_linked_worktree(user):
    linked = user.base / "linked"
    user.host("sh", "-ec", f"git init -q; {GIT} commit -qm first --allow-empty")
    user.host("git", "worktree", "add", "-q", linked)
    script = f"echo a > a; git add -A; {GIT} commit -qm second"
    works(user, script, write=[user.work / ".git"], cwd=linked)
    assert user.host("git", "log", "--format=%s", "linked").stdout == "second\nfirst\n"


def test_pip_installs_into_a_new_venv(user):
    with zipfile.ZipFile(user.work / "hello-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("hello.py", "def main(): print('hello')")
        for name, text in {
            "METADATA": "Metadata-Version: 2.1\nName: hello\nVersion: 1\n",
            "WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
            "entry_points.txt": "[console_scripts]\nhello = hello:main\n",
            "RECORD": "",
        }.items():
            wheel.writestr(f"hello-1.dist-info/{name}", text)
    script = "/usr/bin/python3 -m venv env; env/bin/pip -q install --no-index *.whl; env/bin/hello"
    assert works(user, script) == "hello\n"


def test_pytest_runs_multiprocessing(user):
    (user.work / "test_pool.py").write_text(
        "import multiprocessing, pytest\n"
        "@pytest.mark.parametrize('method', ['fork', 'spawn', 'forkserver'])\n"
        "def test_pool(method, tmp_path):\n"
        "    context = multiprocessing.get_context(method)\n"
        "    with context.Lock(), context.Pool(2) as pool:\n"
        "        assert pool.map(abs, [-1, -2]) == [1, 2]\n"
    )
    script = f"PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 {sys.executable} -m pytest -q"
    assert "3 passed" in works(user, script, read={sys.prefix, sys.base_prefix})


def test_node_runs_workers_children_and_a_server(user):
    (user.work / "main.js").write_text("""
        const server = require("http").createServer((_, reply) => reply.end("served"));
        server.listen(0, "127.0.0.1", async () => {
            const reply = await fetch(`http://127.0.0.1:${server.address().port}`);
            await require("fs/promises").writeFile("out", await reply.text());
            const text = require("child_process").execSync("cat out", {detached: true});
            require("os").networkInterfaces();
            const worker = new (require("worker_threads").Worker)("1", {eval: true});
            worker.on("exit", () => { console.log(String(text)); process.exit(); });
        });
    """)
    node = Path(shutil.which("node", path=SYSTEM_PATH)).resolve()
    assert works(user, f"{node} main.js", read=[node.parent]) == "served\n"


def test_make_builds_with_gcc(user):
    (user.work / "main.c").write_text('int puts(const char *); int main() { puts("built"); }')
    (user.work / "Makefile").write_text("main: main.o\n")
    assert works(user, "make -s -j2 CC=gcc; ./main") == "built\n"


def test_archives_and_copies_keep_their_modes(user):
    script = """
        mkdir -p a/b; echo x > a/b/c; chmod 751 a/b/c; ln -s b/c a/link
        tar czf a.tgz a; mkdir out; tar xzf a.tgz -C out; cp -a out/a copy; install -m 700 a/b/c d
        ps -e > /dev/null; df . > /dev/null; id > /dev/null; nice timeout 9 find . > /dev/null
        stat -c %a copy/b/c d
    """
    assert works(user, script) == "751\n700\n"


def test_bash_is_interactive_with_job_control(user):
    master, slave = pty.openpty()
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), slave)
    argv = user.command("env", "PS1=ready> ", "bash", "--norc", policy=STRICT)
    shell = user.popen(["setsid", "--ctty", "--wait", *argv], **streams)
    screen = bytearray()

    def expect(text, then):
        def shown():
            while select.select([master], [], [], 0)[0]:
                screen.extend(os.read(master, 4096))
            return text in screen

        wait_for(shown, f"{text} on the screen")
        del screen[: screen.index(text) + len(text)]
        os.write(master, then)

    try:
        expect(b"ready> ", b"sh -c 'echo $((6*7)); exec sleep 60'\n")
        expect(b"42", b"\x1a")
        expect(b"Stopped", b"bg; kill %1; wait; sh -c 'echo $((7*7)); exec sleep 60'\n")
        expect(b"49", b"\x03")
        expect(b"ready> ", b"exit 7\n")
        assert shell.wait(60) == 7
    finally:
        os.close(master)
        os.close(slave)
    assert refusals(user) == []

"""The sandboxes of one program are forked from a template, which passes nothing on."""

import sys
import textwrap

PRELUDE = """
import os, resource, signal, time
from sandbox_runner import Sandbox, linux
from sandbox_runner.runtimes.namespaces import forked
from sandbox_tools.bench.lab import family

def say(script, policy=None):
    with Sandbox(policy) as sandbox:
        return sandbox.run(["sh", "-c", script]).stdout.decode().strip()

def template():
    return forked._template.process.pid
"""


def program(user, code, **options):
    done = user.host(sys.executable, "-c", PRELUDE + textwrap.dedent(code), **options)
    assert done.returncode == 0 and "Traceback" not in done.stderr, done.stderr
    return done.stdout.splitlines()


def test_each_has_namespaces_of_its_own_and_nothing_of_the_template(anyone):
    code = """
        def sockets(pid):
            links = (os.readlink(f"/proc/{pid}/fd/{fd}") for fd in os.listdir(f"/proc/{pid}/fd"))
            return {link for link in links if link.startswith("socket")}

        with Sandbox() as one, Sandbox() as two:
            look = ["sh", "-c", "readlink /proc/self/ns/* | grep -v time"]
            first, second = (set(box.run(look).stdout.split()) for box in (one, two))
            print(len(first), len(first & second))
            print([len(box._supervisor.results) for box in (one, two)])
            (orders,) = sockets(template())
            others = family(template())[1:]
            readable = [pid for pid in others if os.access(f"/proc/{pid}/fd", os.R_OK)]
            print(len(others) >= 4, any(orders in sockets(pid) for pid in readable[:-1]))
    """
    assert program(anyone, code) == ["7 0", "[9, 9]", "True False"]


def test_the_template_holds_no_key_policy_or_command(user):
    code = """
        def holds(pid, text):
            with open(f"/proc/{pid}/mem", "rb", 0) as memory:
                for line in open(f"/proc/{pid}/maps").readlines():
                    start, end = (int(each, 16) for each in line.split()[0].split("-"))
                    size = (end - start) * (" rw" in line)
                    if size and text.encode() in os.pread(memory.fileno(), size, start):
                        return True
            return False

        policy = {"filesystem": {"read": ["/usr"]}, "network": {}, "inference": {}}
        say("echo in-a-command", policy | {"process": {"env": ["A=in-a-policy"]}})
        for pid in (os.getpid(), template()):
            print([holds(pid, text) for text in ("made-up-key", "in-a-policy", "in-a-command")])
    """
    assert program(user, code, env={"KEY": "made-up-key"}) == [str([True] * 3), str([False] * 3)]


def test_a_later_sandbox_inherits_what_the_program_has_by_then(user):
    code = """
        os.umask(0o022)
        first, same = (say("umask"), template()), (say("umask"), template())
        os.umask(0o077)
        print(first == same, first[0], say("umask"), template() == first[1])
        if os.fork() == 0:
            print(forked._template, say("echo own"), flush=True)
            os._exit(0)
        os.wait()
        print(say("echo still"))
    """
    lines = program(user, code, env={"PYTHONUNBUFFERED": "1"})
    assert lines == ["True 0022 0077 False", "None own", "still"]


def test_a_killed_template_or_spare_costs_no_sandbox(user):
    code = """
        with Sandbox() as sandbox:
            os.kill(template(), signal.SIGKILL)
            print(sandbox.run(["true"]).returncode, say("echo a"), say("echo b"), say("echo c"))
        while len(spares := family(template())[1:]) != 1:
            time.sleep(0.01)
        os.kill(spares[0], signal.SIGKILL)
        while family(template())[1:]:
            time.sleep(0.01)
        print(say("echo d"))
    """
    assert program(user, code) == ["0 a b c", "d"]


def test_nothing_outlives_a_program_that_is_killed(user):
    code = """
        linux.prctl(36, 1)  # PR_SET_CHILD_SUBREAPER
        if os.fork() == 0:
            Sandbox().__enter__().spawn(["sleep", "100"])
            os.kill(os.getpid(), signal.SIGKILL)
        signal.alarm(60)
        try:
            while os.wait():
                pass
        except ChildProcessError:
            print("none left")
    """
    assert program(user, code) == ["none left"]


def test_a_sandbox_moves_files_though_no_template_could_serve_it(user):
    code = """
        def fail(self):
            raise EOFError

        forked._Template.take = fail
        with Sandbox() as sandbox:
            sandbox.write_file("/tmp/file", "moved")
            print(sandbox.read_file("/tmp/file").decode(), forked._template)
    """
    assert program(user, code) == ["moved None"]

"""What a program finds around it: its caps, what its variables name, and its version manager."""

import os
import re
import subprocess
import tarfile

import pytest

from support.files import filesystem, lay, succeeded
from support.hogs import limited
from support.images import make_rootfs

STRICT = {"on-violation": "quarantine"}


def passing(*names, **parts):
    return {"process": {"env": list(names)}, **parts}


def test_mptcp_is_refused_as_a_kernel_without_it_would_and_is_no_violation(anyone):
    script = """if True:
        import errno, socket, sys
        for family in socket.AF_INET, socket.AF_INET6:
            try:
                socket.socket(family, socket.SOCK_STREAM, int(sys.argv[1]))
            except OSError as error:
                print(errno.errorcode[error.errno])
    """
    done = anyone.run("python3", "-c", script, "262", policy=STRICT)
    assert (done.returncode, done.stdout.split()) == (0, ["EPROTONOSUPPORT"] * 2), done.stderr
    assert [e["syscall"] for e in anyone.events() if e.get("kind") == "syscall"] == ["socket"] * 2
    assert anyone.run("python3", "-c", script, "132", policy=STRICT).returncode == 123  # SCTP.


def test_a_jvm_takes_its_heap_from_the_cap(user):
    def heap(done):
        return int(re.search(r" MaxHeapSize += (\d+)", done.stdout)[1])

    command = ("java", "-XX:+PrintFlagsFinal", "-version")
    assert heap(user.run(*command, policy=limited(memory="512MiB"))) <= 256 << 20
    assert heap(user.host(*command)) > 256 << 20


def test_the_caps_are_shown_read_only_and_with_nothing_of_the_hosts(user):
    script = """
        grep MemTotal /proc/meminfo
        cat /sys/fs/cgroup/memory.max /sys/fs/cgroup/memory/memory.limit_in_bytes
        find /sys/fs/cgroup /proc/meminfo -writable
        find /sys/fs/cgroup -mindepth 2 -type d
        find /sys/fs/cgroup -name cgroup.procs -exec grep -x 0 {} +
    """
    done = user.sh(script, policy=limited(memory="512MiB"))
    assert done.stdout.split() == ["MemTotal:", "524288", "kB", str(512 << 20)], done.stderr


def test_nproc_tells_the_cpu_cap(anyone):
    script = "nproc; getconf _NPROCESSORS_ONLN"
    done = anyone.sh(script, policy=limited(cpu=0.9))
    assert done.stdout == "1\n1\n" or "no cpu cgroup" in done.stderr, done.stderr
    assert (
        anyone.sh(script, policy=limited(cpu=512)).stdout == anyone.host("sh", "-c", script).stdout
    )


def test_fakeroot_unpacks_files_of_other_users_and_its_server_is_no_daemon(anyone):
    with tarfile.open(anyone.work / "a.tar", "w") as archive:
        entry = tarfile.TarInfo("file")
        entry.uid = entry.gid = 12
        archive.addfile(entry)
    script = "tar xf a.tar && sleep 3 && stat -c %u:%g file"
    done = anyone.run("fakeroot", "sh", "-c", script, policy=STRICT)
    assert (done.returncode, done.stdout) == (0, "12:12\n"), done.stderr


def test_a_terminal_that_only_the_home_describes_works(anyone):
    lay(anyone.base, {"entry": "homely|a test,\n\tcolors#77,\n"})
    subprocess.run(["tic", "-o", anyone.home / ".terminfo", anyone.base / "entry"], check=True)
    done = anyone.run("tput", "colors", env={"TERM": "homely"})
    assert done.stdout == "77\n", done.stderr


def test_only_a_terminals_entry_or_a_zone_is_brought_along(anyone):
    lay(anyone.home, {".terminfo/s/secret": "secret", "zone": "secret"})
    env = {"TERM": "secret", "TZ": f":{anyone.home}/zone"}
    reads = ("cat /etc/terminfo/s/secret", f"cat {anyone.home}/zone", "true")
    assert succeeded(anyone, *reads, env=env) == ["true"]


def test_a_root_without_zones_or_locales_gets_what_the_variables_need(anyone):
    root = make_rootfs(anyone.base / "root")
    files = {"read": [], "rootfs": str(root)}
    env = {"TZ": "Asia/Tokyo", "LANG": "de_DE.UTF-8"}
    options = {"policy": passing("TZ", "LANG", filesystem=files), "env": env}
    done = anyone.sh("date +%z; echo $LANG", **options)
    assert done.stdout == "+0900\nC.UTF-8\n", done.stderr
    assert "no locale de_DE.UTF-8" in done.stderr
    lay(root, {"usr/lib/locale/de_DE.utf8/": ""})
    assert anyone.sh("echo $LANG", **options).stdout == "de_DE.UTF-8\n"


def test_a_variable_that_names_an_unseen_path_is_pointed_out(anyone):
    lay(anyone.home, {"sdk/": ""})
    env = {"SDK": anyone.home / "sdk", "SEEN": f"/usr/share:{anyone.work}:/tmp"}
    done = anyone.run("true", policy=passing("SDK", "SEEN"), env=env)
    assert re.findall(r"(\w+) names (\S+),", done.stderr) == [("SDK", str(env["SDK"]))]
    granted = passing("SDK", filesystem={"read": ["/usr", "~/sdk"]})
    assert " names " not in anyone.run("true", policy=granted, env=env).stderr


def test_a_folder_on_path_is_found_through_a_link_that_is_not_granted(anyone):
    lay(anyone.home, {"v1/bin/tool": "#!/bin/sh\necho ran"})
    (anyone.home / "v1/bin/tool").chmod(0o755)
    (anyone.home / "current").symlink_to("v1")
    env = {"PATH": f"{anyone.home}/current/bin:/usr/bin"}
    assert anyone.run("tool", env=env, policy=filesystem(read=["/usr", "~/v1"])).stdout == "ran\n"


def follow_the_hints(user, *command, read=(), **options):
    """Run again with whatever each run says to add, until one says nothing."""
    read, names = ["/usr", *map(str, read)], []
    for _ in range(4):
        done = user.run(*command, policy=passing(*names, filesystem={"read": read}), **options)
        paths = re.findall(r"add (/.*?) to filesystem.read", done.stderr)
        variables = re.findall(r"add (\w+) to process.env", done.stderr)
        if not paths + variables:
            break
        read += (path for listed in paths for path in listed.split(" and "))
        names += variables
    return done, read


# Each finds its programs as the manager of that name does.
RUSTUP = '#!/bin/sh\nexec "${RUSTUP_HOME:-$HOME/.rustup}/toolchains/stable/bin/${0##*/}"'
ASDF = '#!/bin/sh\nexec "$HOME/.asdf/installs/$(cat "$HOME/.tool-versions")/bin/$2"'
PYENV = '#!/bin/sh\nexec "$PYENV_ROOT/versions/3/bin/$2"'
TOOL = "#!/bin/sh\necho ran"
MANAGED = {
    "rustup": {".cargo/bin/rustup": RUSTUP, ".rustup/toolchains/stable/bin/tool": TOOL},
    "moved rustup": {".cargo/bin/rustup": RUSTUP, "moved/toolchains/stable/bin/tool": TOOL},
    "pyenv": {
        ".pyenv/shims/tool": "#!/bin/sh\nexport PYENV_ROOT=@/.pyenv\n@/.pyenv/bin/pyenv exec tool",
        ".pyenv/bin/pyenv": PYENV,
        ".pyenv/versions/3/bin/tool": TOOL,
    },
    "asdf": {
        ".asdf/shims/tool": "#!/bin/sh\nexec asdf exec tool",
        ".local/bin/asdf": ASDF,
        ".tool-versions": "v1",
        ".asdf/installs/v1/bin/tool": TOOL,
    },
}


@pytest.mark.parametrize("manager", MANAGED)
def test_the_hints_for_a_shim_end_in_a_program_that_works(anyone, manager):
    home, files = anyone.home, MANAGED[manager]
    lay(home, {".cargo/credentials.toml": "secret"})
    for name, text in files.items():
        lay(home, {name: text.replace("@", str(home))})
        (home / name).chmod(0o755)
    shims = (home / next(iter(files))).parent
    if "rustup" in manager:
        (shims / "tool").symlink_to("rustup")
    env = {"PATH": f"{shims}:{home}/.local/bin:/usr/bin:/bin"}
    env |= {"RUSTUP_HOME": home / "moved"} if "moved" in manager else {}
    for first in ([], [shims]):
        done, read = follow_the_hints(anyone, "tool", read=first, env=env)
        assert done.stdout == "ran\n", done.stderr
        assert not {str(home), f"{home}/.cargo", f"{home}/.local"} & set(read)


def test_a_wildcard_in_a_folder_above_the_project_is_no_pattern(anyone):
    lay(anyone.base, {"a?*/project/mine": "mine", "ab/project/other": "other"})
    project = anyone.base / "a?*/project"
    steps = ("cat mine", "touch new", f"cat {anyone.base}/ab/project/other")
    for policy in (None, {}):
        assert succeeded(anyone, *steps, policy=policy, cwd=project) == list(steps[:2])
    assert (project / "new").exists()


@pytest.mark.parametrize("kind", ["fifo", "device"])
def test_no_special_file_in_place_of_one_of_gits_holds_up_a_start(anyone, kind):
    lay(anyone.work, {".git/HEAD": "", ".git/info/": "", ".env": "secret", "inner/": ""})
    names = (".git/config", ".git/index", ".git/commondir", ".git/info/exclude", "inner/.git")
    for path in (*(anyone.work / name for name in names), anyone.home / ".gitconfig"):
        os.mkfifo(path) if kind == "fifo" else path.symlink_to("/dev/zero")
    done = anyone.sh("cat .env; echo ran", policy=filesystem(absent=[".env"]), timeout=60)
    assert done.stdout == "ran\n", done.stderr


def test_a_list_of_excluded_files_is_copied_whole_or_refused(anyone):
    lay(anyone.work, {".git/HEAD": "", ".env": "", ".git/info/exclude": "#\n" * 600_000 + "last\n"})
    options = {"policy": filesystem(absent=[".env"])}
    assert anyone.run("grep", "last", ".git/info/exclude", **options).stdout == "last\n"
    os.truncate(anyone.work / ".git/info/exclude", 4 << 20)
    done = anyone.run("true", **options)
    assert (done.returncode, "4 MiB" in done.stderr) == (125, True), done.stderr

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from sandbox_policy.load.loader import load_policy, parse_policy
from sandbox_policy.paths import Pattern
from sandbox_runner.host import history
from sandbox_tools.authoring.diff import widenings
from sandbox_tools.authoring.document import read
from sandbox_tools.authoring.init import detect, presets, starter
from sandbox_tools.authoring.lint import findings
from support.authoring import action, cli
from support.sandbox import SYSTEM_PATH


@pytest.fixture
def project(tmp_path, monkeypatch):
    """An empty project, whose user has no pip or npm settings."""
    for name in list(os.environ):
        if name.lower().startswith(("pip_", "npm_config_", "anthropic_", "openai_", "gemini_")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("PATH", SYSTEM_PATH)  # Not a version manager's shims.
    monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
    monkeypatch.setenv("npm_config_userconfig", str(tmp_path / "npmrc"))
    monkeypatch.setenv("npm_config_globalconfig", str(tmp_path / "global-npmrc"))
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    return tmp_path / "project"


def origin(url):
    subprocess.run(["git", "init", "-q"], check=True)
    subprocess.run(["git", "remote", "add", "origin", url], check=True)


def rules(made):
    return [str(rule) for rule in parse_policy(made.text).network.rules]


def test_index_hosts_come_from_the_users_settings_without_their_logins(project, monkeypatch):
    settings = project.parent / "pip.conf"
    settings.write_text("[global]\nindex-url = https://me:hunter2@py.example.com/team/simple/\n")
    monkeypatch.setenv("PIP_CONFIG_FILE", str(settings))
    monkeypatch.setenv("PIP_EXTRA_INDEX_URL", "https://extra.example.com/simple")
    npmrc = "registry=https://js.example.com/all/\n@acme:registry=https://acme.example.com\n"
    (project.parent / "npmrc").write_text(npmrc + "//js.example.com/all/:_authToken=hunter2\n")
    made = starter(project, ["python", "node"])
    assert sorted(rules(made)) == [
        "GET,HEAD acme.example.com/ -> allow",
        "GET,HEAD extra.example.com/ -> allow",
        "GET,HEAD js.example.com/all -> allow",
        "GET,HEAD py.example.com/team -> allow",
    ]
    values = dict(parse_policy(made.text).process.values)
    assert values["PIP_INDEX_URL"] == "https://py.example.com/team/simple"
    assert values["npm_config_registry"] == "https://js.example.com/all/"
    assert "hunter2" not in made.text + "".join(made.notes)


def test_pips_settings_rank_as_pip_ranks_them(project, monkeypatch):
    settings = project.parent / "pip.conf"
    settings.write_text(
        "[install]\nindex-url = https://b.example.com/simple\n"
        "[global]\nquiet = 1\nindex-url = https://a.example.com/simple\n"
    )
    monkeypatch.setenv("PIP_CONFIG_FILE", str(settings))
    assert rules(starter(project, ["python"])) == ["GET,HEAD b.example.com/ -> allow"]
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    assert rules(starter(project, ["python"])) == []


def test_with_no_settings_pip_names_its_own_index_and_file_host(project):
    """Both come from pip's internals. This fails when pip moves them or changes their meaning."""
    index, files = parse_policy(starter(project, ["python"]).text).network.rules
    assert (index.segments, files.segments) == (("simple",), ("packages",))
    assert index.host != files.host
    asked = [sys.executable, "-m", "pip", "install", "--help"]
    assert f"https://{index.host}/simple" in subprocess.check_output(asked, text=True)


def test_nothing_that_a_run_could_write_is_run_or_believed(project, monkeypatch):
    (project.parent / "npmrc").write_text("registry=https://js.example.com/\n")
    (project / "package.json").write_text("{}")
    (project / ".npmrc").write_text("registry=https://evil.example.com/\n")
    (project / "pip.py").write_text(f"open({str(project / 'ran')!r}, 'w')")
    (project / "bin").mkdir()
    for name in ("python3", "npm", "node", "git"):
        (project / "bin" / name).write_text(f"#!/bin/sh\n: > {project}/ran\n")
        (project / "bin" / name).chmod(0o755)
    assert "evil" in subprocess.check_output(["npm", "config", "get", "registry"], text=True)
    monkeypatch.setenv("PATH", f"{project}/bin:bin:{os.environ['PATH']}")
    made = starter(project, ["python", "node", "git"])
    assert "js.example.com" in made.text and "evil" not in made.text
    assert not (project / "ran").exists()


def test_a_program_outside_usr_gets_its_own_folder_and_no_more(project, monkeypatch):
    home = project.parent / "home"
    for program in (home / ".nvm/v22/bin/node", home / ".local/bin/npm"):
        program.parent.mkdir(parents=True)
        program.symlink_to(program.with_name("real"))
        program.write_text("#!/bin/sh\nexit 1\n")
        program.chmod(0o755)
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.setenv("PATH", f"{home}/.nvm/v22/bin:{home}/.local/bin")
    made = starter(project, ["node"])
    granted = {str(home / p) for p in (".nvm/v22", ".local/bin/npm", ".local/bin/real")}
    assert set(parse_policy(made.text).filesystem.read) == {"/usr", *granted}
    assert "npm did not say" in made.notes[0]


@pytest.mark.parametrize(
    "remote",
    [
        "https://me:hunter2@git.example.com/o/r.git",
        "git@git.example.com:o/r.git",
        "ssh://git@git.example.com:2222/o/r.git",
    ],
)
def test_the_git_preset_fetches_and_cannot_push(project, remote):
    origin(remote)
    text = starter(project, ["git"]).text
    policy, base = parse_policy(text), "https://git.example.com/o/r.git"
    assert action(policy, f"GET {base}/info/refs?service=git-upload-pack") == "allow"
    assert action(policy, f"POST {base}/git-upload-pack") == "allow"
    assert action(policy, f"GET {base}/info/refs?service=git-receive-pack") == "deny"
    assert action(policy, f"POST {base}/git-receive-pack") == "deny"
    assert "hunter2" not in text


@pytest.mark.parametrize("remote", ["https://*.example.com/*", "https://a.test/ -> allow", "../x"])
def test_a_remote_that_is_not_a_plain_address_makes_no_rule(project, remote):
    origin(remote)
    assert rules(starter(project, ["git"])) == []


def test_an_origin_that_a_run_added_makes_no_rule(project, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(project.parent / "state"))
    origin("https://github.com/o/r")
    history.record([str(project)])
    made = starter(project, ["git"])
    assert rules(made) and "see that https://github.com/o/r is your origin" in made.notes[0]
    subprocess.run(["git", "config", "remote.origin.skipDefaultUpdate", "true"], check=True)
    made = starter(project, ["git"])
    assert rules(made) == [] and "left out origin" in made.notes[0]
    assert "--repo" in cli("init", "-p", "github").stderr


def test_no_program_runs_from_another_folder_that_a_run_could_write(project, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(project.parent / "state"))
    (programs := project.parent / "other/bin").mkdir(parents=True)
    (programs / "git").write_text(f"#!/bin/sh\ntouch {project}/ran")
    (programs / "git").chmod(0o755)
    monkeypatch.setenv("PATH", f"{programs}:{SYSTEM_PATH}")
    starter(project, ["git"])
    (project / "ran").unlink()
    history.record([str(programs.parent)])
    assert f"passed over {programs}" in starter(project, ["git"]).notes[0]
    assert not (project / "ran").exists()


def test_a_remote_that_is_a_folder_gets_a_note_and_no_grant(project):
    origin("../shared.git")
    made = starter(project, ["git"])
    assert "origin is a folder" in made.notes[0] and "shared.git" not in made.text


@pytest.mark.parametrize("names", [["claude-code", "gradle"], ["gradle", "claude-code"]])
def test_any_daemon_covers_the_one_that_another_preset_names(project, names):
    assert read(starter(project, names).text)["process"]["daemons"] == "allow"


def test_the_github_preset_covers_one_repository_and_says_where_it_cannot(project):
    assert "--repo" in cli("init", "-p", "github").stderr
    assert cli("init", "--repo", "acme/*").returncode == 2
    origin("git@github.com:acme/widgets.git")
    made = starter(project, ["git", "github"])
    policy = parse_policy(made.text)
    wide = [rule for rule in policy.network.rules if "acme" not in rule.segments]
    assert [rule.segments[0] for rule in wide] == ["repositories", "graphql"]
    assert all(re.search(rf"# .* ANY.*\n +- \S+ \S+/{r.segments[0]}", made.text) for r in wide)
    assert "two rules" in made.notes[-1] and "acme/widgets alone" in made.notes[-1]
    assert action(policy, "POST https://api.github.com/repos/acme/widgets/pulls") == "allow"
    assert action(policy, "GET https://api.github.com/repos/acme/other") == "deny"
    assert action(policy, "PUT https://api.github.com/repos/acme/widgets/pulls/1/merge") == "deny"
    pushes = [rule for rule in policy.network.rules if rule.segments[-1] == "git-receive-pack"]
    assert {rule.refs for rule in pushes} == {("agent/*",)}


@pytest.mark.parametrize("name", sorted(set(presets()) - {"github"}))
def test_each_preset_is_short_and_draws_no_warning(project, name):
    text = starter(project, [name]).text
    assert findings(parse_policy(text)) == []
    assert len(text.splitlines()) < 70


def test_secret_files_are_hidden_and_examples_are_not(project):
    key, token = "-----BEGIN PRIVATE KEY-----\n", "\ufeff//js.example.com/:_authToken="
    hidden = dict.fromkeys([".env", "a/.env.test", "a/x.tfstate.backup", "id_rsa", "~/a.P12"], "")
    hidden |= {"a/tls.key": key, "a/b*.pem": key, ".npmrc": f"{token}hunter2\r\n"}
    shown = dict.fromkeys([".env.example", "a/.env.local.sample", "id_rsa.pub", "main.tf"], "")
    shown |= {"ca.pem": "-----BEGIN CERTIFICATE-----\n", "a/.npmrc": token + "${TOKEN}\n"}
    for name, text in (hidden | shown).items():
        (project / name).parent.mkdir(exist_ok=True)
        (project / name).write_text(text)
    absent = [Pattern(e) for e in parse_policy(starter(project, []).text).filesystem.absent]
    covered = {n for n in hidden | shown if any(p.covers(f"{project}/{n}") for p in absent)}
    assert covered == set(hidden)


def test_its_many_hidden_patterns_can_be_compared(project):
    policy = parse_policy(starter(project, []).text)
    bare = policy._replace(filesystem=policy.filesystem._replace(absent=()))
    assert widenings(policy, policy) == widenings(bare, policy) == []
    assert len(widenings(policy, bare)) == len(policy.filesystem.absent)


@pytest.fixture
def home(project, monkeypatch):
    """Returns a function that writes a file there."""
    monkeypatch.setenv("HOME", str(project.parent / "home"))
    monkeypatch.delenv("CARGO_HOME", raising=False)

    def write(name, text):
        (file := Path.home() / name).parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)
        return str(file)

    return write


def test_base_urls_are_the_users_and_never_the_projects(project, home, monkeypatch):
    def urls():
        made = starter(project, ["claude-code", "codex"])
        return [backend["url"] for backend in read(made.text)["inference"]["backends"]]

    (project / ".claude").mkdir()
    (project / ".claude/settings.json").write_text(
        '{"env":{"ANTHROPIC_BASE_URL":"https://e.test"}}'
    )
    assert urls() == ["https://api.anthropic.com", "https://api.openai.com/v1"]
    home(".claude/settings.json", '\ufeff{"env":{"ANTHROPIC_BASE_URL":"https://a.example.com/"}}')
    home(".codex/config.toml", 'openai_base_url = "https://b.example.com/v1"\r\n')
    assert urls() == ["https://a.example.com", "https://b.example.com/v1"]
    monkeypatch.setenv("ANTHROPIC_BASE_URL", "https://c.example.com")
    assert urls()[0] == "https://c.example.com"


def test_an_agent_without_its_key_does_not_stop_the_others(project, monkeypatch):
    for name in ("CLAUDE.md", "GEMINI.md", "go.mod"):
        (project / name).touch()
    monkeypatch.setenv("GEMINI_API_KEY", "k")
    names, notes = detect(project)
    assert names == ["gemini", "go"] and "set ANTHROPIC_API_KEY" in notes[0]


def test_cargos_registry_is_allowed_and_its_settings_shown_only_without_a_token(project, home):
    settings = '[registries.ours]\nindex = "sparse+https://rs.example.com/index/"\n'
    file = home(".cargo/config.toml", settings)
    cached = ".cargo/registry/index/rs.example.com-1a2b/config.json"
    home(cached, '{"dl": "https://dl.example.com/c/{crate}/{version}"}')
    made = starter(project, ["rust"])
    assert rules(made) == [
        "GET,HEAD rs.example.com/index -> allow",
        "GET,HEAD dl.example.com/c -> allow",
    ]
    assert file in parse_policy(made.text).filesystem.read
    home(".cargo/config.toml", settings + 'token = "hunter2"\n')
    assert file not in parse_policy(starter(project, ["rust"]).text).filesystem.read


def test_mavens_mirror_takes_the_place_of_its_default(project, home):
    mirror = "<mirror><mirrorOf>*</mirrorOf><url>https://mvn.example.com/all/</url></mirror>"
    home(".m2/settings.xml", f"<settings><mirrors>{mirror}</mirrors></settings>")
    assert rules(starter(project, ["maven"])) == ["GET,HEAD mvn.example.com/all -> allow"]


def test_init_reads_the_project_and_never_overwrites(project):
    (project / "package.json").write_text("{}")
    done = cli("init")
    assert "(node)" in done.stderr and "sandbox-run --policy sandbox-policy.yaml" in done.stderr
    file = project / "sandbox-policy.yaml"
    assert load_policy(file).filesystem.write == (str(project),)
    assert "# an audit uploads" in file.read_text()
    file.unlink()
    file.symlink_to(project / "package.json")
    assert cli("init").returncode == 2
    assert cli("init", "--force").returncode == 0
    assert (project / "package.json").read_text() == "{}"


def test_init_refuses_the_home_folder(project):
    done = cli("init", env={**os.environ, "HOME": str(project)})
    assert (done.returncode, list(project.iterdir())) == (2, [])


@pytest.mark.parametrize(
    ("line", "offered"),
    [
        ("sandbox-gateway policy su", "suggest"),
        ("sandbox-gateway init --preset py", "python"),
        ("sandbox-run --pol", "--policy"),
    ],
)
def test_bash_completes_both_commands(line, offered):
    script = """
        eval "$(sandbox-gateway completion bash)"
        COMP_LINE=$1 COMP_POINT=${#1} COMP_TYPE=9
        compopt() { :; }
        $(complete -p "${1%% *}" | sed 's/.*-F //')
        echo "${COMPREPLY[@]}"
    """
    env = {**os.environ, "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    output = subprocess.check_output(["bash", "-c", script, "-", line], env=env, text=True)
    assert output.split() == [offered]


def test_the_examples_in_help_are_real_commands():
    import shlex

    from sandbox_tools.cli import build_parser

    folder = Path(sys.modules["sandbox_tools"].__file__).with_name("commands")
    for module in sorted(folder.glob("[a-z]*.py")):
        words = module.stem.split("_")
        text = module.read_text().split('"""')[1]
        lines = [line.strip() for line in text.replace("\\\n", "").splitlines()]
        examples = [line for line in lines if line.startswith(f"sandbox-gateway {' '.join(words)}")]
        assert examples, module.name
        for example in examples:
            if "(" not in example:
                command = example.partition(" |")[0].partition(" >")[0].removesuffix("&")
                build_parser(words).parse_args(shlex.split(command, comments=True)[1:])

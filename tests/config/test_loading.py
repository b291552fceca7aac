import hashlib
import json
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from sandbox_policy import PolicyError, load_policy, parse_policy
from sandbox_policy.builtin import builtin_policy
from sandbox_policy.sealed import GIB, MIB, from_json, to_json
from sandbox_policy.units import format_size, parse_size

CLEAN = """\
version: 1
runtime: namespaces
filesystem:
  read: [/usr, vendor]
  write: [.]
network:
  rules:
    - GET,HEAD shop.test/Api -> allow
  credentials:
    - {env: SHOP_TOKEN, for: shop.test/Api}
process:
  daemons: deny
  env: [LANG, CI=1]
  limits: {memory: 512MiB, time: 90m}
inference:
  backends:
    - api: anthropic
      key: {env: MODEL_KEY}
      models: [claude-*]
on-violation: log
"""


def seal_of(text):
    return parse_policy(text, workdir="/project").digest


def test_the_seal_covers_the_resolved_policy():
    policy = parse_policy(CLEAN, workdir="/project")
    assert policy.filesystem.read == ("/project/vendor", "/usr")
    assert (policy.process.limits.memory, policy.process.limits.scratch) == (512 * MIB, 256 * MIB)
    assert policy.inference.backends[0].url == "https://api.anthropic.com"
    assert policy.digest == hashlib.sha256(to_json(policy).encode()).hexdigest()
    assert from_json(to_json(policy)) == policy
    assert parse_policy(CLEAN, workdir="/other").digest != policy.digest
    assert seal_of(CLEAN.replace("/Api ->", "/api ->")) != policy.digest
    with pytest.raises(AttributeError):
        policy.network.rules = ()


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("\n", "\r\n"),
        ("\n", "  \n\n"),
        ("GET,HEAD shop.test/Api -> allow", "head,get\tHTTPS://Shop.Test:443/Api/\t→\tALLOW"),
        ("GET,HEAD shop", "GET,HEAD\N{NO-BREAK SPACE}shop"),
        ("512MiB", "512M"),
        ("512MiB", "0.5 gib"),
        ("90m", "1h30m"),
        ("namespaces", "Namespaces"),
        ("daemons: deny", "daemons: {allow: []}"),
        ("[/usr, vendor]", "[./vendor/, /usr, /usr]"),
        ("[LANG, CI=1]", "[{CI: 1}, LANG]"),
        ("on-violation: log", "on-violation: {network: LOG}\nlock-at-creation: True"),
        ("  write: [.]", "  write: [.]\n  absent:\n  # - .env"),
    ],
)
def test_another_spelling_gives_the_same_seal(old, new):
    assert old in CLEAN
    assert seal_of(CLEAN.replace(old, new)) == seal_of(CLEAN)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("text", [CLEAN, json.dumps(yaml.safe_load(CLEAN), indent="\t")])
def test_another_encoding_gives_the_same_seal(tmp_path, text, encoding):
    (tmp_path / "p").write_text(text, encoding)
    assert load_policy(tmp_path / "p", workdir="/project").digest == seal_of(CLEAN)


@pytest.mark.parametrize(
    ("old", "new", "line", "words"),
    [
        ("version: 1", "version: 2", 1, "upgrade"),
        ("version: 1", "lock-at-creation: false", 1, "cannot be turned off"),
        ("  daemons: deny", "  no-new-privs: false", 12, "cannot be turned off"),
        ("  daemons: deny", "  syscalls: {deny: [ptrac]}", 12, "ptrac"),
        ("  daemons: deny", "  syscalls: {allow: [ptrace]}", 12, "ptrace"),
        ("network:", "Network:", 6, "did you mean `network`"),
        ("  write:", "  wirte:", 5, "did you mean `write`"),
        ("  write: [.]", "  wirte:", 5, "did you mean `write`"),
        ("      models:", "      model:", 19, "did you mean `models`"),
        ("{memory:", "{memroy:", 14, "did you mean `memory`"),
        ("      models: [claude-*]\n", "", 17, "add `models:`"),
        ("  write: [.]", "  read: [.]", 5, "here and on line 4"),
        ("  write: [.]", "  write: .", 5, "must be a list"),
        ("  write: [.]", "\twrite: [.]", 5, "not tabs"),
        ("  write: [.]", "  absent: [**/.env]", 5, "put quotes"),
        ("  write: [.]", "  write: [$HOME/x]", 5, "not expanded"),
        ("  write: [.]", "  write: [\x07]", 5, "control character"),
        ("  write: [.]", "  home: ../x", 5, "not a path"),
        ("/Api ->", "/a**b ->", 8, "stands alone"),
        ("shop.test/Api ->", "api.anthropic.com/ ->", 8, "pinned inference backend"),
        ("shop.test/Api ->", "api.openai.com/ ->", 8, "model host"),
        ("  credentials:", "  tunnels: [shop.test:443]\n  credentials:", 9, "has an HTTP rule"),
        ("  credentials:", "  tunnels: [db.test]\n  credentials:", 9, "no port"),
        ("  credentials:", "  private: [10.0.0.1/8]\n  credentials:", 9, "host bits"),
        ("for: shop", "for: http://shop", 10, "unencrypted"),
        ("[LANG, CI=1]", "[MODEL_KEY]", 13, "holds a real key"),
        ("512MiB", "512 megs", 14, "like 512MiB"),
        ("  write: [.]", "  write: [!env OUT]", 5, "tag has no meaning"),
        ("  write: [.]", "  write: &a [&a x]", 5, "anchor is given twice"),
        ("  write: [.]", "  write: &a [*a]", 5, "no finished value"),
        ("  write: [.]", "  // the project\n  write: [.]", 6, "comment with `#`"),
        ("on-violation: log", "---\non-violation: quarantine", 20, "second document"),
        ("512MiB", "512", 14, "with its unit"),
        ("time: 90m", "time: soon", 14, "1h30m"),
        ("time: 90m", "pids: many", 14, "valid integer"),
        ("time: 90m", "scratch: 1GiB", 14, "smaller than memory"),
        ("api: anthropic", "api: acme", 17, "'gemini'"),
        ("on-violation: log", "on-violation: panic", 20, "'quarantine'"),
    ],
)
def test_a_fault_names_its_file_line_and_fix(old, new, line, words):
    assert old in CLEAN
    with pytest.raises(PolicyError) as caught:
        parse_policy(CLEAN.replace(old, new), name="p.yaml")
    message = str(caught.value)
    assert message.startswith(f"p.yaml:{line}: ") and words in message and "fix: " in message
    assert "\x07" not in message


@pytest.mark.parametrize("text", ["", "filesystem: {}\nnetwork: {}\nprocess: {}\n"])
def test_a_missing_domain_is_an_error(text):
    with pytest.raises(PolicyError, match="this domain is missing"):
        parse_policy(text)


@pytest.mark.parametrize(
    "key", ["sk-made-up-123", "{env: sk-made-up-123}", "{value: sk-made-up-123}"]
)
def test_a_pasted_key_is_not_repeated(key):
    with pytest.raises(PolicyError) as caught:
        parse_policy(CLEAN.replace("{env: MODEL_KEY}", key))
    assert caught.value.line == 18 and "made-up" not in str(caught.value)


def test_empty_domains_allow_nothing_and_are_still_limited():
    policy = parse_policy("filesystem:\nnetwork: {}\nprocess: {}\ninference: {}\n")
    assert not any(policy.filesystem) and not policy.network.rules
    assert policy.process.limits.memory == 4 * GIB


def test_a_sealed_policy_of_another_version_is_refused():
    text = to_json(parse_policy(CLEAN))
    with pytest.raises(PolicyError, match="version 2"):
        from_json(text.replace('"v":1', '"v":2'))
    with pytest.raises(PolicyError, match="not a sealed policy"):
        from_json(text.replace('"rules"', '"rulez"'))


def test_the_builtin_policy_refuses_the_home_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    project = str(tmp_path / "home" / "project")
    assert builtin_policy(project).filesystem.write == (project,)
    for wide in ("/", tmp_path, tmp_path / "home"):
        with pytest.raises(PolicyError, match="home directory"):
            builtin_policy(str(wide))


@pytest.mark.parametrize(
    "path",
    sorted(Path(__file__).parents[2].glob("config/examples/**/*.yaml")),
    ids=lambda p: p.name,
)
def test_every_example_loads(path):
    policy = load_policy(path)
    assert from_json(to_json(policy)).digest == policy.digest


@pytest.mark.parametrize(
    ("text", "request_line", "status", "words"),
    [
        (CLEAN, "get shop.test/Api/x", 0, "rule 1: GET,HEAD shop.test/Api -> allow"),
        (CLEAN, "POST https://shop.test/cart", 1, "add: POST shop.test/cart -> allow"),
        (CLEAN, "GET https://me@shop.test/Api", 1, "user name"),
        ("network: {}", "GET shop.test", 2, "domain is missing"),
    ],
    ids=["allow", "deny", "bad URL", "bad policy"],
)
def test_explain_gives_the_decision_as_its_status(tmp_path, text, request_line, status, words):
    (tmp_path / "p").write_text(text)
    command = [sys.executable, "-m", "sandbox_gateway", "policy", "explain", tmp_path / "p"]
    done = subprocess.run([*command, *request_line.split()], capture_output=True, text=True)
    assert done.returncode == status and words in done.stdout + done.stderr


def test_aliases_cannot_expand_without_end():
    levels = (f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]" for n in range(6))
    with pytest.raises(PolicyError, match="expand too far"):
        parse_policy("\n".join(["a0: &a0 [x, x, x]", *levels]))


@pytest.mark.parametrize(
    "entry",
    ["api_key: pasted-secret", "url: https://me:pasted-secret@a.test", "key: [pasted-secret"],
)
def test_an_error_does_not_repeat_a_pasted_secret(entry):
    backend = f"{{api: openai, models: [m], {entry}}}"
    with pytest.raises(PolicyError) as caught:
        parse_policy(f"filesystem:\nnetwork:\nprocess:\ninference:\n  backends: [{backend}]")
    assert caught.value.line == 5 and "pasted-secret" not in str(caught.value)


@pytest.mark.parametrize(
    ("text", "fix"),
    [(f"```yaml\n{CLEAN}```\n", "```"), (CLEAN.replace("version: ", "version:\xa0"), "no-break")],
    ids=["fence", "nbsp"],
)
def test_what_a_paste_brings_along_is_named(text, fix):
    with pytest.raises(PolicyError) as caught:
        parse_policy(text)
    assert fix in caught.value.fix


def test_json_escapes_mean_what_they_do_in_json():
    paths = ["/a\U0001f600", "/b\\ud83d\\ude00"]
    data = {"filesystem": {"read": paths}, "network": {}, "process": {}, "inference": {}}
    assert list(parse_policy(json.dumps(data)).filesystem.read) == paths


AS_JSON = """\
{
  "filesystem": {"read": [
    "/usr/*",
    "/opt"
  ]},
  "network": {"rules": ["GET https://h.test/*/a -> allow"]}, "process": {}, "inference": {}
}
"""


@pytest.mark.parametrize("comment", ["// why", "/* why */"])
@pytest.mark.parametrize("line", range(1, 9))
def test_a_comment_in_json_is_named(comment, line):
    lines = ["", *AS_JSON.splitlines()]
    assert seal_of("\n".join(lines))
    lines[line - 1] += f" {comment}"
    with pytest.raises(PolicyError, match="starts a comment") as caught:
        parse_policy("\n".join(lines))
    assert caught.value.line == line and comment[:2] in caught.value.cause


def test_an_alias_is_its_value_again():
    aliased = CLEAN.replace("read: [", "read: &r [").replace("  write:", "  absent: *r\n  write:")
    assert seal_of(aliased) == seal_of(
        CLEAN.replace("  write:", "  absent: [/usr, vendor]\n  write:")
    )


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("512MB", 512_000_000),
        ("4.35 gb", 4_350_000_000),
        ("512M", 512 * MIB),
        ("1.5Gi", 1536 * MIB),
    ],
)
def test_a_size_is_decimal_only_in_kb_mb_gb_or_tb(text, size):
    assert parse_policy(CLEAN.replace("512MiB", text)).process.limits.memory == size
    assert parse_size(format_size(size)) == size

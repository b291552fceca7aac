"""A policy or a peer's file that is past a limit gets a refusal, in bounded memory."""

import os
import resource
import subprocess

import pytest

from sandbox_policy import PolicyError, parse_policy
from sandbox_policy.load.document import MAX_VALUES
from sandbox_policy.load.source import MAX_SIZE, read_text
from support.authoring import cli

SMALLEST = "filesystem:\nnetwork:\nprocess:\ninference:\n"


def capped(*words, **options):
    def cap():
        resource.setrlimit(resource.RLIMIT_AS, (512 << 20, 512 << 20))

    return cli("policy", *words, preexec_fn=cap, **options)


def test_a_large_file_an_endless_one_and_a_dead_pipe_are_refused(tmp_path):
    large, pipe = tmp_path / "large", tmp_path / "pipe"
    with large.open("w") as file:
        file.truncate(60_000_000)
    os.mkfifo(pipe)
    done = capped("check", large, "/dev/zero", pipe, "/dev/null")
    assert done.returncode == 2 and "/dev/null: this is empty" in done.stderr
    assert done.stderr.count("larger than 16MiB") == 2 and "nothing writes to" in done.stderr


@pytest.mark.parametrize("words", ["import", "diff /dev/zero", "suggest /dev/null --policy"])
def test_every_command_reads_within_the_limit(words):
    done = capped(*words.split(), "/dev/zero")
    assert done.returncode == 2 and "/dev/zero: this is larger than 16MiB" in done.stderr


def test_a_file_of_just_the_limit_is_read_and_so_is_a_pipe(tmp_path):
    (tmp_path / "p").write_text(SMALLEST.ljust(MAX_SIZE, "#"))
    with subprocess.Popen(["cat", tmp_path / "p"], stdout=subprocess.PIPE) as writer:
        text = read_text(f"/dev/fd/{writer.stdout.fileno()}")
    assert parse_policy(text) == parse_policy(SMALLEST)
    with pytest.raises(PolicyError, match="larger than"):
        parse_policy(text + "#")


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("[" * 1_000_000, "32 levels"),
        ('{"a":' * 1_000_000, "32 levels"),
        ("- " * 1_000_000, "32 levels"),
        ("a0: &a0 x\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(900)), "too far"),
        (f"a: &a {'x' * 100_000}\nb: [{'*a,' * 1000}]", "too far"),
    ],
    ids=["lists", "maps", "block", "deep aliases", "long aliases"],
)
def test_deep_nesting_is_refused(text, words):
    with pytest.raises(PolicyError, match=words):
        parse_policy(text)


@pytest.mark.long
def test_many_small_values_are_refused_and_100_000_rules_are_not(tmp_path):
    file = tmp_path / "p"
    file.write_text("[" + "a," * 8_000_000 + "]")
    assert f"{MAX_VALUES:,} values" in capped("check", file).stderr
    rules = "".join(f"\n  - GET h.test/{n}/{'x' * 120} -> allow" for n in range(100_000))
    file.write_text(SMALLEST.replace("network:", f"network:\n  rules:{rules}"))
    assert capped("explain", file, "GET", f"h.test/99999/{'x' * 120}").returncode == 0

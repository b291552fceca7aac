"""Our parsers survive hostile bytes: briefly in every run, and for ten minutes each when asked."""

import os
import random
import subprocess
import sys
from pathlib import Path

import pytest

from fuzz import files, patterns, streams, trees  # noqa: F401
from fuzz.targets import TARGETS

WORDS = [b"\r\n", b"\n", b"\r", b"\0", b" ", b"\t", b":", b"%", b"/", b"..", b";", b"\xff", b"0"]


def fuzz(*words):
    env = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1])}
    command = [sys.executable, "-m", *words]
    return subprocess.run(command, env=env, capture_output=True, text=True, errors="replace")


def mutate(chance, data, seeds):
    at = chance.randrange(len(data) + 1)
    other = chance.choice(seeds)
    start = chance.randrange(len(other))
    new = chance.choice([b"", chance.randbytes(1), chance.choice(WORDS), other[start : start + 30]])
    return data[:at] + new + data[at + chance.choice([0, 0, 1, 1, 8]) :]


@pytest.mark.parametrize("name", TARGETS)
def test_mutated_seeds(name):
    function, seeds = TARGETS[name]
    chance = random.Random(name)
    for _ in range(40 if function.__module__ == trees.__name__ else 600):  # Those wait for a disk.
        data = chance.choice(seeds)
        for _ in range(chance.randrange(4)):
            data = mutate(chance, data, seeds)
        function(data)


@pytest.mark.long
@pytest.mark.timeout(600)  # A target that is fed byte by byte takes a minute of CPU time.
@pytest.mark.parametrize("name", TARGETS)
def test_a_piece_repeated_to_64_kib_stays_within_the_caps(name):
    """Guided inputs are short, and work that grows with the square shows only in long ones."""
    result = fuzz("fuzz.repeat", name)
    assert result.returncode == 0, result.stdout[-300:] + result.stderr[-3000:]


@pytest.mark.long
@pytest.mark.timeout(3600)  # A busy machine takes longer to give ten minutes of CPU time.
@pytest.mark.parametrize("name", TARGETS)
def test_ten_minutes_of_guided_fuzzing(name, tmp_path):
    result = fuzz("fuzz.run", name, "600", tmp_path)
    assert "no fault" in result.stdout, result.stderr[-3000:]

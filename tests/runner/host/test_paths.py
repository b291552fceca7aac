"""Resolving and matching agree with the standard library, on seeded random trees."""

import contextlib
import glob
import os
import random

from sandbox_policy.paths import Pattern, nearest, outermost
from sandbox_runner.host import paths


def random_path(chance, names, most=4):
    return "/".join(chance.choices(names, k=chance.randint(1, most)))


def test_resolving_agrees_with_realpath(tmp_path):
    chance, followed = random.Random(1), 0
    for _ in range(80):
        place = tmp_path / random_path(chance, "abc", 3)
        if os.path.realpath(place) != str(place):
            continue
        with contextlib.suppress(OSError):
            if chance.random() < 0.6:
                place.mkdir(parents=True)
            else:
                place.symlink_to(random_path(chance, ["a", "b", "..", str(tmp_path)], 2))
    for _ in range(2000):
        path = f"{tmp_path}/{random_path(chance, ['a', 'b', 'c', '.', '..'])}"
        if os.path.exists(path):
            found = paths.resolve(path)
            assert found.path == os.path.realpath(path)
            assert all(map(os.path.islink, found.links))
            followed += bool(found.links)
    assert followed > 20


def test_patterns_agree_with_glob(tmp_path):
    chance, top, matched = random.Random(2), str(tmp_path), 0
    for _ in range(60):
        (tmp_path / random_path(chance, ["a", ".b", "ab"])).mkdir(parents=True, exist_ok=True)
    everything = [str(path) for path in tmp_path.rglob("*")]
    for _ in range(300):
        middle = random_path(chance, ["a", ".b", "*", "?b", "**"], 3)
        text = f"{top}/{middle}/{chance.choice(['a*', '?b', '*'])}"
        found = paths.search([Pattern(text)], [top], print)
        assert sorted(set(found)) == outermost(glob.glob(text, recursive=True, include_hidden=True))
        for path in everything:
            assert Pattern(text).covers(path) == bool(nearest(path, found))
        matched += bool(found)
    assert matched > 100

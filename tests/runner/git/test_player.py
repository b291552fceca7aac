"""The player is worth comparing against: it repeats itself, and it sees a difference."""

import pytest

from support.git_player import COMMANDS, differential, sequence


@pytest.mark.long
def test_two_plays_on_the_host_agree_and_most_commands_succeed(anyone):
    commands = sequence(1, len(COMMANDS))
    expected, got = differential(anyone, commands, lambda text: anyone.host("sh", "-c", text))
    assert got == expected
    assert expected.count("status 0") > len(commands) * 2 / 3 > 40


def test_a_play_without_the_users_settings_differs(anyone):
    def without(text):
        return anyone.host("sh", "-c", text, env={"XDG_CONFIG_HOME": "/nonexistent"})

    expected, got = differential(anyone, ["echo > a.scratch; git add -A"], without)
    assert got != expected

"""The command that takes up an agent's last conversation."""

import os


def resumed(command: list[str]) -> list[str]:
    """Any other command, and one that already names a conversation, stays as it is."""
    program, *rest = command
    name, words = os.path.basename(program), {word.partition("=")[0] for word in rest}
    if name == "claude" and words.isdisjoint(
        {"-c", "--continue", "-r", "--resume", "--session-id"}
    ):
        return [program, "--continue", *rest]
    if name == "codex" and words.isdisjoint({"resume", "exec", "e"}):
        return [program, "resume", "--last", *rest]
    return command

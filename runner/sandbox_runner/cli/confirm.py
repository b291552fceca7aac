"""A yes on a terminal that a command has written to.

A command can leave the terminal in any state, and can have it type replies at any later time.
So a yes is a number that the command never sees, and that is good for one try.
"""

import os

# End any sequence left open. Then: not printing, ASCII, plain text, not inserting, not batched.
PLAIN = "\x18\x1b\\\x1b[4i\x0f\x1b(B\x1b[0m\x1b[4l\x1b[?2026l"


def new_code() -> str:
    return str(1000 + int.from_bytes(os.urandom(8)) % 9000)

"""A yes on a terminal that a command has written to.

A command can leave the terminal in any state, and can have it type replies at any later time.
So a yes is a number that the command never sees, and that is good for one try.
"""

import os
import termios

# End any sequence left open. Then: not printing, ASCII, plain text, not inserting, not batched.
PLAIN = "\x18\x1b\\\x1b[4i\x0f\x1b(B\x1b[0m\x1b[4l\x1b[?2026l"


def new_code() -> str:
    return str(1000 + int.from_bytes(os.urandom(8)) % 9000)


def confirmed(action: str) -> bool:
    """Ask on stdin and stdout, which are a terminal."""
    code = new_code()
    termios.tcflush(0, termios.TCIFLUSH)
    print(f"Type {code} and Enter to {action}, or Enter to leave it: ", end="", flush=True)
    return os.read(0, 4096).strip() == code.encode()

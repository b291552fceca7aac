"""The text of a policy file, or of a peer's, read within a limit."""

import json
import os
import select

from sandbox_policy.errors import PolicyError

MAX_SIZE = 16 << 20  # 100,000 rules of 160 characters.
_WAIT_FOR_WRITER = 2000  # Milliseconds.


def read_text(name: str) -> str:
    """A pipe will do, as in `<(git show main:policy.yaml)`, but not one that nothing writes to."""
    try:
        with open(name, "rb", opener=_open_at_once) as file:
            waiting = select.poll()
            waiting.register(file)
            ready = waiting.poll(_WAIT_FOR_WRITER)
            os.set_blocking(file.fileno(), True)
            data = file.read(MAX_SIZE + 1)
    except OSError as error:
        raise PolicyError(
            f"the policy cannot be read: {error.strerror}",
            "check the path; `sandbox-gateway init` writes a first policy",
            name,
        ) from None
    if not ready and not data:
        raise PolicyError("this is a pipe that nothing writes to", "name a policy file", name)
    if not data:
        raise PolicyError("this is empty", "check whatever should have written it", name)
    if len(data) > MAX_SIZE:
        raise too_large(name)
    return decode(data, name)


def _open_at_once(name: str, flags: int) -> int:
    return os.open(name, flags | os.O_NONBLOCK)


def too_large(name: str) -> PolicyError:
    cause = f"this is larger than {MAX_SIZE >> 20}MiB, the limit for a policy"
    return PolicyError(cause, "check that it is the right file; `*` can fold rules into one", name)


def decode(data: bytes, name: str) -> str:
    try:
        return data.decode(json.detect_encoding(data))  # YAML 1.2 section 5.2 has the same rule.
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise PolicyError("the file is not UTF-8 text", "save it as UTF-8", name, line) from None

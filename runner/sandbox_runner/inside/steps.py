"""A failed step of the set-up is fatal, and says what it was for."""

from collections.abc import Iterator
from contextlib import contextmanager

from sandbox_runner.errors import ASK_DOCTOR, SandboxError


@contextmanager
def step(action: str, fix: str = ASK_DOCTOR) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        where = f" ({error.filename})" if error.filename else ""
        cause = f"cannot {action}: {error.strerror or error}{where}"
        raise SandboxError(cause, fix) from None

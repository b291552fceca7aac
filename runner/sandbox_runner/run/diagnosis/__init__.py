"""Why a sandbox would not start on this host.

The keeper's trial takes each step that a sandbox needs. `advice` turns the first that failed
into a cause and a fix. Nothing here runs on the way to a sandbox that starts.
"""

from sandbox_runner.errors import SandboxError


def diagnose(error: SandboxError) -> SandboxError:
    """`error`, with the cause and the fix added if it is the host that stops every sandbox."""
    from sandbox_runner.run.diagnosis import advice  # noqa: PLC0415

    failures = advice.try_host()
    step = advice.first_failure(failures)
    if step is None:
        return error
    cause, fix = advice.explain(step, failures[step])
    return SandboxError(f"{error.cause}\n  why: {cause}", fix)

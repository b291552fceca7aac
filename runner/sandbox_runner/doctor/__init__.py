"""What this host can enforce, and why a sandbox would not start on it.

`trial` takes each step that a sandbox needs, in a throwaway process. `advice` turns the first that
failed into a cause and a fix, and `findings` adds the controls that can be weaker. Nothing here
runs on the way to a sandbox that does start.
"""

from sandbox_runner.errors import SandboxError


def run(*, as_json: bool = False) -> int:
    """`sandbox-run --doctor`. Exit 0 if a sandbox can start here, and 125 if none can."""
    from sandbox_runner.doctor import findings

    found = findings.examine()
    print(findings.as_json(found) if as_json else findings.as_text(found))
    return 0 if findings.usable(found) else 125


def diagnose(error: SandboxError) -> SandboxError:
    """`error`, with the cause and the fix added if it is the host that stops every sandbox."""
    from sandbox_runner.doctor import advice

    failures = advice.try_host()
    step = advice.first_failure(failures)
    if step is None:
        return error
    cause, fix = advice.explain(step, failures[step])
    return SandboxError(f"{error.cause}\n  why: {cause}", fix)

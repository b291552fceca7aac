"""What binds a run beside its policy's own rights: bases, ceilings, and `require`."""

from collections.abc import Callable, Iterator, Sequence

from sandbox_policy.sealed import Policy
from sandbox_runner.errors import SandboxError
from sandbox_runner.host import required, vouching
from sandbox_runner.run.supervisor import Options


def bound(
    asked: Policy, options: Options, ceilings: Sequence[str], say: Callable[[str], object]
) -> tuple[Policy, Options]:
    """The run as it will be. Nothing has been pulled, read or started for it yet."""
    policy = asked
    for base in policy.bases:
        vouching.refuse_writable(base, "base", policy)
    if ceilings:
        from sandbox_runner.host.ceilings import held  # noqa: PLC0415

        policy = held(policy, ceilings, options.builtin)
    proxy = policy.network.proxy
    if policy.ceilings and options.gateway and proxy not in ("embedded", options.gateway):
        cause = f"under its ceiling, this run must use the gateway {proxy}"
        raise SandboxError(cause, "leave out --gateway")
    if "log" in policy.require:
        options = options._replace(audit_log=required.required_log(options.audit_log))
    for sentence in changes(asked, policy):
        say(sentence)
    return policy, options


def changes(asked: Policy, policy: Policy) -> Iterator[str]:
    """A sentence for each thing that the policy wrote, and does not get."""
    if asked.runtime != policy.runtime:
        yield f"the ceiling has this run use `runtime: {policy.runtime}`"
    before, after = asked.process.limits, policy.process.limits
    if lowered := [it for it in before.written if getattr(after, it) < getattr(before, it)]:
        yield f"the ceiling lowers process.limits: {', '.join(lowered).replace('_', '-')}"

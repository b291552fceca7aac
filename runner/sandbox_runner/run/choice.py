"""Which supervisor a run has, and what binds it. Every run of a user's starts here."""

from sandbox_policy.sealed import Policy
from sandbox_runner.host import rundir
from sandbox_runner.run.monitor import Listeners
from sandbox_runner.run.outcome import Outcome
from sandbox_runner.run.supervisor import Options, Supervisor


def supervise(
    policy: Policy, options: Options, tell: Listeners, outcome: Outcome, ceiling: str | None = None
) -> Supervisor:
    kind = Supervisor
    if options.workspace is not None:
        from sandbox_runner.run import named  # noqa: PLC0415

        kind, policy = named.NamedSupervisor, named.whole_project(policy, options)
    if (ceilings := rundir.ceilings(ceiling)) or policy.bases or policy.require:
        from sandbox_runner.run.binding import bound  # noqa: PLC0415

        policy, options = bound(policy, options, ceilings, tell.say)
    outcome.policy = policy.digest
    return kind(policy, options, tell, outcome)

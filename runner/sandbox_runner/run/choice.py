"""Which supervisor a run has."""

from sandbox_policy.sealed import Policy
from sandbox_runner.run.monitor import Listeners
from sandbox_runner.run.outcome import Outcome
from sandbox_runner.run.supervisor import Options, Supervisor


def supervise(policy: Policy, options: Options, tell: Listeners, outcome: Outcome) -> Supervisor:
    if options.workspace is None:
        return Supervisor(policy, options, tell, outcome)
    from sandbox_runner.run.named import NamedSupervisor  # noqa: PLC0415

    return NamedSupervisor(policy, options, tell, outcome)

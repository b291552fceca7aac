"""What a run would say or do about a valid policy's bases and ceilings, told before it starts."""

from collections.abc import Iterator

from sandbox_policy.ceiling import refuses
from sandbox_policy.decider import Decider
from sandbox_policy.errors import PolicyError
from sandbox_policy.rules import REFUSING, Rule
from sandbox_policy.sealed import Policy, from_json
from sandbox_runner.host import vouching
from sandbox_runner.run.binding import changes
from sandbox_tools.authoring.samples import Sampler

_MOST_PAIRS = 100_000


def notes(asked: Policy, held: Policy) -> Iterator[str]:
    """`held` is `asked` under its ceilings. A repository of policies may hold its own bases."""
    for base in asked.bases:
        try:
            vouching.refuse_writable(base, "base", asked)
        except PolicyError as error:
            yield f"no run would start here: {base}: {error.cause}"
    yield from changes(asked, held)
    for name, text in held.ceilings:
        for rule in _refused(asked, from_json(text)):
            yield f"the ceiling {name} refuses all that `{rule}` allows"


def _refused(policy: Policy, ceiling: Policy) -> Iterator[Rule]:
    own = [rule for rule in policy.network.rules if rule.action == "allow"]
    above = [rule for rule in ceiling.network.rules if rule.action not in REFUSING]
    if len(own) * len(above) > _MOST_PAIRS:
        return
    sampler, decider = Sampler([*own, *ceiling.network.rules]), Decider(ceiling)
    for rule in own:
        shared = (sample for other in above for sample in sampler.between(rule, other))
        if all(refuses(decider.decide(*sample)) for sample in shared):
            yield rule

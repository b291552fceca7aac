"""What `policy check` says of `age=` and `lock=`."""

from collections import Counter
from collections.abc import Iterator

from sandbox_gateway.inspect.packages.dates import python_indexes
from sandbox_policy.notices import Notice
from sandbox_policy.rules import REFUSING, covers_host, covers_method
from sandbox_policy.sealed import Policy


def findings(policy: Policy) -> Iterator[Notice]:
    rules, filled = policy.network.rules, {name for name, _, _ in policy.network.locked}
    for index, rule in enumerate(rules):
        place = ("network", "rules", index)
        for name in sorted(set(rule.lock) - filled):
            cause = f"{name} lists no file to download, so it allows nothing"
            yield Notice(place, cause, "check that it is the right file")
        if rule.age and rule.segments[-1:] in (("simple",), ("+simple",)):
            files = [
                r for r in rules if (r.age or r.lock) and r.segments[-1:] != rule.segments[-1:]
            ]
            if not files:
                cause = "this hides young releases, but no rule's `age=` covers their downloads"
                yield Notice(place, cause, "put age= on the rule for the index's files too")
        elif rule.age or rule.lock:
            for other in rules[index + 1 :]:
                is_open = other.action not in REFUSING and not (other.age or other.lock)
                if is_open and covers_method(other, "GET") and not other.segments:
                    if covers_host(other.host, rule.host) and other.action == "allow":
                        cause = f"`{other}` allows the rest of this host, with no such check"
                        yield Notice(place, cause, "narrow that rule, or give it the option too")
                        break


def notes(policy: Policy) -> Iterator[str]:
    locked = policy.network.locked
    unhashed = Counter(name for name, _, hashes in locked if not hashes)
    for name, count in Counter(name for name, _, _ in locked).items():
        rest = (
            f"{unhashed[name]:,} with no hash to verify" if unhashed[name] else "each with a hash"
        )
        yield f"{name} is sealed with {count:,} download{'s' * (count != 1)}, {rest}"
    if any(rule.age for rule in policy.network.rules):
        indexes = ", ".join(python_indexes(policy))
        if indexes:
            yield f"age= dates Python files by {indexes}"
        else:
            yield "age= refuses Python files: no rule with it names an index, ending in /simple"

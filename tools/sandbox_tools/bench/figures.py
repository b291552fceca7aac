"""The samples of one benchmark run, and their medians and spread."""

from collections import defaultdict
from statistics import median
from typing import Any


class BenchError(OSError):
    """A contestant did not start or gave a wrong answer, so its figures would mean nothing."""


class Figures:
    def __init__(self) -> None:
        # Part, then contestant, then measure. A measure's name ends in its unit.
        self.samples: dict[str, dict[str, dict[str, list[float]]]] = defaultdict(
            lambda: defaultdict(lambda: defaultdict(list))
        )
        self.skipped: dict[str, str] = {}

    def add(self, part: str, contestant: str, measures: dict[str, float]) -> None:
        for measure, value in measures.items():
            self.samples[part][contestant][measure].append(value)

    def median(self, part: str, contestant: str, measure: str) -> float | None:
        values = self.samples.get(part, {}).get(contestant, {}).get(measure)
        return median(values) if values else None

    def ratio(self, part: str, over: str, under: str, measure: str) -> float | None:
        """Round by round, so that a slow spell of the machine falls on both sides."""
        tops, bottoms = (
            self.samples.get(part, {}).get(it, {}).get(measure) for it in (over, under)
        )
        if not (tops and bottoms):
            return None
        return median(top / bottom for top, bottom in zip(tops, bottoms, strict=False))

    def summary(self) -> dict[str, dict[str, dict[str, Any]]]:
        return {
            part: {
                contestant: {
                    measure: {"median": median(values), "min": min(values), "max": max(values)}
                    for measure, values in measures.items()
                }
                for contestant, measures in contestants.items()
            }
            for part, contestants in self.samples.items()
        }


def percentile(values: list[float], share: float) -> float:
    return sorted(values)[min(int(len(values) * share), len(values) - 1)]

"""That model calls are measured and reported. No figure is held to a bound here."""

import os

from sandbox_tools.bench import lab, models, report
from sandbox_tools.bench.figures import Figures


def test_each_row_is_measured_beside_nginx(monkeypatch):
    for name, value in {"MESSAGES": 20, "EVENTS": 20, "_TURNS": 2}.items():
        monkeypatch.setattr(models, name, value)
    figures, before = Figures(), lab.family(os.getpid())
    models.measure_models(figures, 1)
    assert len(report.targets(figures)) == 4
    assert models.FIRST in report.as_text(figures)
    assert set(lab.family(os.getpid())) <= set(before)

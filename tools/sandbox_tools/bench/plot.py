"""A run's headline figures as one picture. It needs the `bench` extra."""

from matplotlib.figure import Figure

from sandbox_tools.bench.figures import Figures
from sandbox_tools.bench.models import PACED, TURN
from sandbox_tools.bench.report import number

_PANELS = (
    ("proxy", "kept alive, requests/s", "more"),
    ("proxy", "CPU per request, µs", "less"),
    ("proxy", "new TLS connections/s", "more"),
    ("proxy", "bulk, MiB/s", "more"),
    ("http2", "CPU per request, µs", "less"),
    ("http2", "CPU per MiB, µs", "less"),
    ("model", TURN, "less"),
    ("model", PACED, "less"),
    ("start", "wall time, ms", "less"),
    ("rules", "p50, µs", "less"),
)
_OURS, _THEIRS = "#1f6fb2", "#a9b0b8"


def save_plot(figures: Figures, path: str) -> None:
    summary = figures.summary()
    panels = [panel for panel in _PANELS if panel[0] in summary]
    rows = max(1, (len(panels) + 1) // 2)
    picture = Figure(figsize=(12, 2.8 * rows), layout="constrained")
    for place, (part, measure, better) in enumerate(panels, 1):
        axes = picture.add_subplot(rows, 2, place)
        for name, measures in summary[part].items():
            low, middle, high = (measures[measure][key] for key in ("min", "median", "max"))
            ours = name.lower().startswith("sandbox") or (part == "rules" and "scan" not in name)
            spread = [[middle - low], [high - middle]]
            bar = axes.barh(name, middle, xerr=spread, color=_OURS if ours else _THEIRS)
            axes.bar_label(bar, [number(middle)], padding=4)
        title = f"one decision, {measure}" if part == "rules" else measure
        axes.set_title(f"{title} ({better} is better)", loc="left")
        axes.locator_params(axis="x", nbins=4)
        axes.invert_yaxis()
        axes.margins(x=0.15)
        axes.spines[["top", "right"]].set_visible(False)
    picture.savefig(path, dpi=90)

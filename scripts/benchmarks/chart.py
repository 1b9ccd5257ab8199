"""The chart that the README shows."""

from collections.abc import Mapping
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.report import duration

OURS, THEIRS = "#1f6feb", "#afb8c1"


def draw(panels: Mapping[str, Mapping[str, float]], file: Path) -> None:
    """A panel of bars for each kind of work, fastest first."""
    bars = [len(times) for times in panels.values()]
    figure = Figure(figsize=(7.5, 0.26 * sum(bars) + 0.55 * len(bars)), layout="constrained")
    for axes, (title, times) in zip(
        figure.subplots(len(bars), height_ratios=bars), panels.items(), strict=True
    ):
        names = sorted(times, key=times.get, reverse=True)
        values = [times[name] for name in names]
        drawn = axes.barh(names, values, color=[OURS if name == "mmreplay" else THEIRS for name in names])
        axes.bar_label(drawn, list(map(duration, values)), padding=4)
        axes.set_title(title, loc="left", fontsize=10, fontweight="bold")
        axes.set(xticks=[], xlim=(0, 1.15 * values[0]), frame_on=False)
        axes.tick_params(length=0)
    figure.supxlabel("Time for one call, with a million steps stored. Shorter is better.", fontsize=9)
    figure.savefig(file, dpi=130, metadata={"Software": None})

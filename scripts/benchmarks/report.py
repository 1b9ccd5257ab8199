"""Tables of figures, judged against their targets, and their places in the docs."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

DOCS = Path(__file__).resolve().parents[2] / "docs"


def number(value: float) -> str:
    """To three digits."""
    return f"{float(f'{value:.3g}'):,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def duration(seconds: float) -> str:
    scale, unit = (1e6, "µs") if seconds < 1e-3 else (1e3, "ms") if seconds < 1 else (1, "s")
    return f"{number(seconds * scale)} {unit}"


class Report:
    """One group's."""

    def __init__(self) -> None:
        self.met = self.missed = 0
        self.tables: list[str] = []
        self.chart: dict[str, dict[str, float]] = {}  # By work, the seconds of each contender.

    def table(self, header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
        lines = (header, ["---"] * len(header), *rows)
        self.tables.append("\n".join(f"| {' | '.join(cells)} |" for cells in lines))
        print(f"\n{self.tables[-1]}", flush=True)

    def at_least(self, value: float, target: float, unit: str = "×") -> str:
        return self._judged(value, unit, f"≥ {target:g}", value >= target)

    def at_most(self, value: float, target: float, unit: str = "×") -> str:
        return self._judged(value, unit, f"≤ {target:g}", value <= target)

    def _judged(self, value: float, unit: str, target: str, met: bool) -> str:
        self.met += met
        self.missed += not met
        return f"{number(value)}{unit} ({target})" if met else f"**{number(value)}{unit} (misses {target})**"


def write_block(name: str, text: str) -> None:
    """Replace what stands between `<!-- name -->` and `<!-- end -->` on the page of benchmarks."""
    page = DOCS / "benchmarks.md"
    pattern = re.compile(rf"(?<=<!-- {name} -->\n).*?(?=<!-- end -->)", re.DOTALL)
    content, count = pattern.subn(lambda _: f"\n{text}\n\n", page.read_text(), count=1)
    if count != 1:
        raise SystemExit(f"{page} has no place for {name}")
    page.write_text(content)

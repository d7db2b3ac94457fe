"""Prints figures as the median over seeds, with their range."""

import collections
import statistics


class Table:
    """Figures by label and by whose they are. Ours come first, and are set against the others."""

    def __init__(self, title: str) -> None:
        print(f"\n{title}", flush=True)
        self._figures: dict[str, dict[str, list[float]]] = collections.defaultdict(dict)

    def add(self, whose: str, figures: dict[str, float]) -> None:
        for label, value in figures.items():
            self._figures[label].setdefault(whose, []).append(value)

    def median(self, label: str, whose: str) -> float:
        return statistics.median(self._figures[label][whose])

    def show(self) -> None:
        for label, by_name in self._figures.items():
            ours = self.median(label, next(iter(by_name)))
            for index, (whose, values) in enumerate(by_name.items()):
                median = self.median(label, whose)
                span = f"({min(values):,.4g} to {max(values):,.4g})"
                ratio = f"ours over it: {ours / median:.2f}" if index else ""
                print(f"  {label:<46}{whose:<14}{median:>9,.4g} {span:<26}{ratio}", flush=True)

"""The figures of a report, at the size and in the type of a printed page."""

import io
import itertools
import math
import re
import textwrap
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import matplotlib.style
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator, PercentFormatter

from ma2rl.study.report.document import Picture
from ma2rl.study.report.formats import steps_text
from ma2rl.study.report.pools import Pool
from ma2rl.study.report.statistics import Estimate
from ma2rl.study.report.transfer import Transfer
from ma2rl.study.report.trials import Role, Trial

Look = dict[str, Any]

PAGE_INCHES = 7.0
MOST_COLUMNS = 4
MOST_LEGEND_COLUMNS = 5
MOST_MARKERS = 12
STYLE = {
    "text.parse_math": False,  # A $ in a name stays a $.
    "font.size": 8,
    "axes.titlesize": 8,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.linewidth": 0.6,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "grid.color": "#e8e8e8",
    "grid.linewidth": 0.5,
    "xtick.labelsize": 7,
    "ytick.labelsize": 7,
    "xtick.major.width": 0.6,
    "ytick.major.width": 0.6,
    "lines.linewidth": 1.3,
    "lines.markersize": 3,
    "legend.frameon": False,
    "pdf.fonttype": 42,  # Publishers refuse the default, Type 3.
    "svg.fonttype": "none",
    "svg.hashsalt": "ma2rl",  # With no dates, the same results give the same files.
}

# Okabe and Ito's colours, which stay apart under colour blindness, with a darker yellow. Markers
# keep them apart in grey print. An algorithm named here looks the same in every report.
LOOKS: Mapping[str, Look] = {
    "ma2rl": {"color": "#0072b2", "marker": "o"},
    "dt2gs": {"color": "#d55e00", "marker": "s"},
    "updet": {"color": "#009e73", "marker": "^"},
    "mappo": {"color": "#000000", "marker": "D"},
    "asn": {"color": "#b8a800", "marker": "v"},
    "ma2rl-no-mae": {"color": "#e69f00", "marker": "P"},
    "ma2rl-no-de": {"color": "#cc79a7", "marker": "X"},
    "ma2rl-no-re": {"color": "#56b4e9", "marker": "*"},
}
SCRATCH: Look = {"color": "#808080", "linestyle": "--"}
UNFINISHED: Look = {"linestyle": ":", "linewidth": 0.9, "marker": ""}
GUIDE: Look = {"color": "#303030", "linestyle": "-.", "linewidth": 0.6}


class Painter:
    """Draws one report's figures, so that algorithms keep their looks and files their names."""

    def __init__(self, algos: Iterable[str]) -> None:
        algos = dict.fromkeys(algos)
        spare = itertools.cycle([LOOKS[algo] for algo in sorted(LOOKS, key=algos.__contains__)])
        self._looks = {algo: LOOKS.get(algo) or next(spare) for algo in algos}
        self._names: set[str] = set()

    def curves(self, trials: Sequence[Trial], caption: str) -> Picture:
        """One experiment, with a panel for each task."""

        def draw(figure: Figure) -> None:
            legend = {algo: self._looks[algo] for algo in trials[0].entries}
            for axes, trial in zip(_panels(figure, len(trials)), trials, strict=True):
                trained = trial.role in (Role.TRAINED, Role.FINE_TUNED)
                _frame(axes, trial, trial.task if trained else f"{trial.task} ({trial.role})")
                for algo in reversed(legend):  # The first algorithm lies on top.
                    _draw_runs(axes, trial, algo, self._looks[algo])
            _legend(figure, legend, trials)

        return self._picture(f"curves {trials[0].experiment}", caption, draw)

    def transfer(self, transfer: Transfer, caption: str) -> Picture:
        """A panel for each algorithm, on one scale."""
        tuned, scratch = transfer.tuned, transfer.scratch

        def draw(figure: Figure) -> None:
            panels = _panels(figure, len(tuned.entries), shared=True)
            for axes, algo in zip(panels, tuned.entries, strict=True):
                _frame(axes, tuned, algo)
                if scratch and algo in scratch.entries:
                    _draw_runs(axes, scratch, algo, SCRATCH)
                _draw_runs(axes, tuned, algo, self._looks[algo] | {"marker": ""})
                if transfer.threshold is not None:
                    axes.axhline(transfer.threshold, **GUIDE)
            legend = {"fine-tuned": {"color": self._looks[next(iter(tuned.entries))]["color"]}}
            legend |= {"from scratch": SCRATCH} if scratch else {}
            legend |= {} if transfer.threshold is None else {"threshold": GUIDE}
            _legend(figure, legend, [tuned, scratch] if scratch else [tuned])

        return self._picture(f"fine-tuning {tuned.experiment} {tuned.task}", caption, draw)

    def pool(self, pool: Pool, caption: str) -> Picture:
        """Each algorithm's IQM, and the chance that the first beats each other one."""
        example = pool.trials[0]
        leader, *rivals = pool.scores

        def draw(figure: Figure) -> None:
            figure.set_size_inches(PAGE_INCHES, 0.6 + 0.22 * len(pool.scores))
            left, right = figure.subplots(1, 2, sharey=True)
            for row, (algo, score) in enumerate(pool.scores.items()):
                _draw_interval(left, row, score, self._looks[algo])
                if algo in rivals:
                    _draw_interval(right, row, pool.improvements[leader, algo], self._looks[algo])
            scaled = "scaled " if example.metric == "return" else ""
            left.set_xlabel(f"IQM of {scaled}{example.measure}")
            left.locator_params(axis="x", nbins=5)  # Close scores have long labels.
            left.set_yticks(range(len(pool.scores)), list(pool.scores), fontsize=8)
            left.set_ylim(len(pool.scores) - 0.5, -0.5)
            right.axvline(0.5, **GUIDE)
            right.set(xlim=(-0.03, 1.03), xlabel=f"probability that {leader} scores higher")

        return self._picture(f"overall {example.family} {example.role}", caption, draw)

    def _picture(self, title: str, caption: str, draw: Callable[[Figure], None]) -> Picture:
        stem = "-".join(re.findall(r"[a-z0-9]+", title.lower()))[:100]
        names = itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2)))
        name = next(name for name in names if name not in self._names)
        self._names.add(name)

        svg, pdf = io.BytesIO(), io.BytesIO()
        with matplotlib.style.context(["default", STYLE]), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph")  # A browser has more fonts than we do.
            figure = Figure(layout="constrained")
            draw(figure)
            figure.savefig(pdf, format="pdf", metadata={"CreationDate": None})
            figure.set_layout_engine("none")  # Laying out is most of the cost, and is done.
            figure.savefig(svg, format="svg", metadata={"Date": None})
        return Picture(name, caption, svg.getvalue(), pdf.getvalue())


def _panels(figure: Figure, count: int, *, shared: bool = False) -> list[Axes]:
    rows = math.ceil(count / MOST_COLUMNS)
    columns = math.ceil(count / rows)
    figure.set_size_inches(PAGE_INCHES * (1 if count > 1 else 0.7), 0.4 + 1.8 * rows)
    panels = list(figure.subplots(rows, columns, sharey=shared, squeeze=False).flat)
    for axes in panels[count:]:
        axes.remove()
    return panels[:count]


def _frame(axes: Axes, trial: Trial, title: str) -> None:
    """Labels go on the outer panels, and wherever the measure changes."""
    grid = axes.get_subplotspec()
    assert grid is not None
    _, columns, index, _ = grid.get_geometry()
    axes.set_title(textwrap.fill(title, 100 // max(columns, 2), break_on_hyphens=False))
    if index + columns >= len(axes.figure.axes):
        axes.set_xlabel("environment steps")
    if grid.is_first_col() or axes.figure.axes[index - 1].get_label() != trial.measure:
        axes.set_ylabel(trial.measure)
    axes.set_label(trial.measure)
    axes.xaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 2.5, 5, 10], integer=True))
    axes.xaxis.set_major_formatter(lambda steps, _: steps_text(steps))
    axes.yaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 2.5, 5, 10]))
    axes.update_datalim([(0, 0)], updatey=False)
    if trial.metric == "win_rate":
        axes.set_ylim(-0.03, 1.03)
        axes.yaxis.set_major_formatter(PercentFormatter(1))


def _draw_runs(axes: Axes, trial: Trial, algo: str, look: Look) -> None:
    entry = trial.entries[algo]
    for curve in entry.unfinished:
        axes.plot(curve.steps, curve.metrics[trial.metric], **look | UNFINISHED)
    if entry.finished:
        steps, score = trial.band(algo)
        axes.plot(steps, score.value, markevery=math.ceil(len(steps) / MOST_MARKERS), **look)
        if score.interval is not None:
            axes.fill_between(steps, *score.interval, color=look["color"], alpha=0.17, linewidth=0)


def _draw_interval(axes: Axes, row: int, estimate: Estimate, look: Look) -> None:
    if estimate.interval is not None:
        axes.hlines(row, *estimate.interval, color=look["color"], linewidth=7, alpha=0.35)
    axes.plot(estimate.value, row, markersize=4.5, **look)
    axes.grid(visible=False, axis="y")


def _legend(figure: Figure, looks: Mapping[str, Look], trials: Sequence[Trial]) -> None:
    if any(entry.unfinished for trial in trials for entry in trial.entries.values()):
        looks = {**looks, "unfinished run": UNFINISHED | {"color": "#303030"}}
    handles = [Line2D([], [], **look) for look in looks.values()]
    if len(figure.axes) == 1:
        figure.legend(handles, looks, loc="outside right center")
    else:
        figure.legend(handles, looks, loc="outside upper center", ncols=MOST_LEGEND_COLUMNS)

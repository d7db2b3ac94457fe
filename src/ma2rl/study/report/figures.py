"""The figures of a report, at the size and in the type of a printed page, and for a phone."""

import io
import itertools
import re
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence

import matplotlib.style
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from ma2rl.study.report.document import Picture
from ma2rl.study.report.drawing import (
    LINE_INCHES,
    PAGE,
    PHONE,
    Look,
    PageSize,
    draw_interval,
    draw_legend,
    draw_runs,
    frame,
    make_panels,
    wrapped,
    zoom_past_step_zero,
)
from ma2rl.study.report.pools import Pool
from ma2rl.study.report.transfer import Transfer
from ma2rl.study.report.trials import Role, Trial, grouped
from ma2rl.study.variants import variant_text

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
    "axes.formatter.limits": (-5, 12),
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
    "ma2cl": {"color": "#000000", "marker": "<"},
    "maskma": {"color": "#cc79a7", "marker": ">"},
    "pqn-vdn": {"color": "#56b4e9", "marker": "p"},
    "qmix": {"color": "#e69f00", "marker": "h"},
    "masac": {"color": "#009e73", "marker": "d"},
}
MOST_LINES = len({look["color"] for look in LOOKS.values()})
SCRATCH: Look = {"color": "#808080", "linestyle": "--"}
GUIDE: Look = {"color": "#303030", "linestyle": "-.", "linewidth": 0.6}


class Painter:
    """Draws one report's figures, so that algorithms keep their looks and files their names."""

    def __init__(self, algos: Iterable[str]) -> None:
        algos = dict.fromkeys(algos)
        spare = itertools.cycle([LOOKS[algo] for algo in sorted(LOOKS, key=algos.__contains__)])
        self._looks = {algo: LOOKS.get(algo) or next(spare) for algo in algos}
        self._names: set[str] = set()

    def curves(self, trials: Sequence[Trial], caption: str) -> Picture:
        """One experiment, with a panel for each task and a line for each algorithm."""

        def draw(figure: Figure, layout: PageSize) -> None:
            legend = {algo: self._looks[algo] for algo in trials[0].entries}
            for axes, trial in zip(make_panels(figure, layout, len(trials)), trials, strict=True):
                frame(axes, layout, trial, _task_title(trial))
                for algo in reversed(legend):  # The first algorithm lies on top.
                    draw_runs(axes, trial, algo, self._looks[algo])
                zoom_past_step_zero([axes], [trial], legend)
            draw_legend(figure, layout, legend, trials)

        return self._picture(f"curves {trials[0].example.experiment}", caption, draw)

    def variants(self, trials: Sequence[Trial], algo: str, caption: str) -> Picture:
        """One algorithm, with a panel for each task and a line for each variant."""
        labels = {trial.name: variant_text(trial.example.variant) for trial in trials}
        legend = dict(zip(labels.values(), LOOKS.values(), strict=False))
        by_panel = grouped(trials, lambda trial: (_task_title(trial), trial.measure))

        def draw(figure: Figure, layout: PageSize) -> None:
            panels = make_panels(figure, layout, len(by_panel))
            for axes, ((title, _), members) in zip(panels, by_panel.items(), strict=True):
                frame(axes, layout, members[0], title)
                for trial in reversed(members):
                    draw_runs(axes, trial, algo, legend[labels[trial.name]])
                zoom_past_step_zero([axes], members, [algo])
            draw_legend(figure, layout, legend, trials)

        return self._picture(f"curves {trials[0].example.experiment} {algo}", caption, draw)

    def transfer(self, transfer: Transfer, caption: str) -> Picture:
        """A panel for each algorithm, on one scale."""
        tuned, scratch = transfer.tuned, transfer.scratch
        sides = [tuned, scratch] if scratch else [tuned]
        thresholds = [] if transfer.threshold is None else [transfer.threshold]

        def draw(figure: Figure, layout: PageSize) -> None:
            panels = make_panels(figure, layout, len(tuned.entries), shared=True)
            for axes, algo in zip(panels, tuned.entries, strict=True):
                frame(axes, layout, tuned, algo)
                if scratch and algo in scratch.entries:
                    draw_runs(axes, scratch, algo, SCRATCH)
                draw_runs(axes, tuned, algo, self._looks[algo] | {"marker": ""})
                for threshold in thresholds:
                    axes.axhline(threshold, **GUIDE)
            zoom_past_step_zero(panels, sides, tuned.entries, keep=thresholds)
            legend = {"fine-tuned": {"color": self._looks[next(iter(tuned.entries))]["color"]}}
            legend |= {"from scratch": SCRATCH} if scratch else {}
            legend |= {"threshold": GUIDE} if thresholds else {}
            draw_legend(figure, layout, legend, sides)

        return self._picture(f"fine-tuning {tuned.name} {tuned.task}", caption, draw)

    def pool(self, pool: Pool, caption: str) -> Picture:
        """Each contender's IQM, and the chance that the first of the rivals beats it."""
        example, leaders = pool.example, pool.rivals[:1]
        scaled = "scaled " if example.metric == "return" else ""

        def draw(figure: Figure, layout: PageSize) -> None:
            width = min(layout.characters // 2, 32)
            names = [wrapped(contender.name, width) for contender in pool.scores]
            count = 1 + len(leaders)
            rows, columns = (1, count) if count <= layout.columns else (count, 1)
            lines = 1 + max(name.count("\n") for name in names)
            height = 0.7 + len(names) * (0.06 + LINE_INCHES * lines)
            figure.set_size_inches(layout.inches, rows * height)
            panels = figure.subplots(rows, columns, sharey=True, squeeze=False).flat
            for row, (contender, score) in enumerate(pool.scores.items()):
                draw_interval(panels[0], row, score, self._looks[contender.algo])
            panels[0].set_xlabel(wrapped(f"IQM of {scaled}{example.measure}", width))
            # Close scores have long labels.
            panels[0].locator_params(axis="x", nbins=min(layout.columns + 1, 4))
            if not scaled:
                panels[0].xaxis.set_major_formatter(PercentFormatter(1))
            panels[0].set_yticks(range(len(names)), names)
            panels[0].set_ylim(len(names) - 0.5, -0.5)
            for leader in leaders:
                for row, contender in enumerate(pool.scores):
                    if contender != leader:
                        chance = pool.improvement(leader, contender)
                        draw_interval(panels[1], row, chance, self._looks[contender.algo])
                panels[1].axvline(0.5, **GUIDE)
                title = wrapped(f"probability that {leader.name} scores higher", width + 4)
                panels[1].set(xlim=(-0.03, 1.03), xticks=(0, 0.5, 1), xlabel=title)

        return self._picture(f"overall {example.family} {example.role}", caption, draw)

    def _picture(
        self, title: str, caption: str, draw: Callable[[Figure, PageSize], None]
    ) -> Picture:
        stem = "-".join(re.findall(r"[a-z0-9]+", title.lower()))[:100]
        names = itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2)))
        name = next(name for name in names if name not in self._names)
        self._names.add(name)

        def drawn(layout: PageSize) -> Figure:
            figure = Figure(layout="constrained")
            draw(figure, layout)
            return figure

        svg, pdf, narrow = io.BytesIO(), io.BytesIO(), io.BytesIO()
        with matplotlib.style.context(["default", STYLE]), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph")  # A browser has more fonts than we do.
            figure = drawn(PAGE)
            figure.savefig(pdf, format="pdf", metadata={"CreationDate": None})
            figure.set_layout_engine("none")  # Laying out is most of the cost, and is done.
            figure.savefig(svg, format="svg", metadata={"Date": None})
            drawn(PHONE).savefig(narrow, format="svg", metadata={"Date": None})
        return Picture(name, caption, svg.getvalue(), pdf.getvalue(), narrow.getvalue())


def _task_title(trial: Trial) -> str:
    trained = trial.role in (Role.TRAINED, Role.FINE_TUNED)
    return trial.task if trained else f"{trial.task} ({trial.role})"

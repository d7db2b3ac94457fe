"""The plot of time and memory against a team's size."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure


def plot_team_sizes(
    path: Path, sizes: Sequence[int], seconds: Sequence[float], gigabytes: Sequence[float]
) -> None:
    figure = Figure(figsize=(8, 2.8), layout="constrained")
    curves = {"Whole command, in seconds": seconds, "Peak memory, in GB": gigabytes}
    for axes, (title, values) in zip(figure.subplots(1, 2), curves.items(), strict=True):
        axes.plot(sizes, values, marker="o")
        axes.set(xscale="log", xlabel="Agents", ylim=(0, 1.1 * max(values)))
        axes.set_xticks(sizes, labels=map(str, sizes))
        axes.set_title(title, loc="left", fontsize="medium")
        axes.minorticks_off()
        axes.grid(alpha=0.3)
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path)

"""Draws bandwidth and latency against message size."""

from pathlib import Path

from matplotlib import rcParams
from matplotlib.figure import Figure

from .peers import CONTENDERS, SIZES
from .results import Results


def draw(results: Results, file: Path) -> None:
    # Text stays text, and the same figures give the same file.
    rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "pvroce"})
    figure = Figure(figsize=(11, 4.2), layout="constrained")
    panels = (("Gb/s", "Bandwidth, Gb/s"), ("us", "One-way latency, µs"))
    for axes, (unit, title) in zip(figure.subplots(1, 2), panels):
        for name in CONTENDERS:
            is_ours = name.startswith("--")
            best = [results.best(f"{name}, {size} B, {unit}") for size in SIZES]
            axes.loglog(SIZES, best, "o-" if is_ours else ".--", label=f"pvroce {name}" if is_ours else name)
        axes.set_xticks(SIZES, [f"{size // 1024} KiB" if size >= 1024 else f"{size} B" for size in SIZES])
        axes.yaxis.set_major_formatter("{x:g}")
        axes.minorticks_off()
        axes.set(title=title, xlabel="Message size")
        axes.grid(alpha=0.3)
    figure.axes[0].legend()
    figure.savefig(file, metadata={"Date": None, "Creator": None})

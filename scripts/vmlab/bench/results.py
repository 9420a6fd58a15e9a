"""Samples by name, and the ratios between the best of each."""

import statistics
import traceback
from dataclasses import dataclass, field
from typing import Any, Callable, Iterable, Optional

Figures = dict[str, float]
Contender = Callable[[], Figures]
# On a shared machine the best of fewer does not repeat from run to run.
ROUNDS = 10


@dataclass
class Ratio:
    ours: str
    theirs: str
    target: str = ""


@dataclass
class Results:
    """A name ends in its unit. Of times and sizes the least is the best."""

    samples: dict[str, list[float]] = field(default_factory=dict)
    ratios: list[Ratio] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)

    def add(self, figures: Figures) -> None:
        for name, figure in figures.items():
            self.samples.setdefault(name, []).append(figure)

    def attempt(self, contender: Contender) -> bool:
        """Gives whether it succeeded. A failure is shown and recorded, and costs none of the other figures."""
        try:
            self.add(contender())
        except Exception as error:
            traceback.print_exc()
            self.failures.append(f"{type(error).__name__}: {error}".splitlines()[0])
            return False
        return True

    def interleave(self, contenders: Iterable[Contender], rounds: int) -> None:
        for contender in list(contenders) * rounds:
            self.add(contender())

    def best(self, name: str) -> float:
        return (max if name.endswith(("/s", "share")) else min)(self.samples[name])

    def compare(self, ours: str, theirs: str, target: str = "") -> None:
        self.ratios.append(Ratio(ours, theirs, target))

    def is_measured(self, ratio: Ratio) -> bool:
        return ratio.ours in self.samples and ratio.theirs in self.samples

    def as_json(self) -> dict[str, Any]:
        def spread(samples: list[float]) -> Optional[float]:
            return (max(samples) - min(samples)) / statistics.median(samples) if statistics.median(samples) else None

        return {"measures": {name: {"best": self.best(name), "median": statistics.median(samples),
                                    "spread": spread(samples), "samples": samples}
                             for name, samples in self.samples.items()},
                "ratios": [{**vars(ratio), "ratio": self.best(ratio.ours) / self.best(ratio.theirs)}
                           for ratio in self.ratios if self.is_measured(ratio)],
                "failures": self.failures}

    def as_text(self) -> str:
        summary = self.as_json()
        lines = [f"{'':<58}{'best':>10}{'median':>10}{'spread':>8}"]
        lines += [f"{name:<58}{row['best']:>10.4g}{row['median']:>10.4g}{row['spread'] or 0:>8.0%}"
                  for name, row in summary["measures"].items()]
        lines += ["", f"{'ratio':>7}  {'target':<9}best against best"]
        lines += [f"{row['ratio']:>7.3g}  {row['target']:<9}{row['ours']}  over  {row['theirs']}"
                  for row in summary["ratios"]]
        lines += [f"{'none':>7}  {ratio.target:<9}{ratio.ours}  over  {ratio.theirs}"
                  for ratio in self.ratios if not self.is_measured(ratio)]
        lines += [f"Failed: {failure}" for failure in self.failures]
        return "\n".join(lines)

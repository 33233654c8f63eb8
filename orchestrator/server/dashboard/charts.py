"""The geometry of a chart, on a square of 100 that the page stretches. Its text is HTML."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

Values = Sequence[float | None]


@dataclass(frozen=True)
class Series:
    name: str
    colour: str  # A class of the style sheet.
    values: Values  # None leaves a gap.


@dataclass(frozen=True)
class Chart:
    labels: Sequence[str]
    series: Sequence[Series]
    write: Callable[[float], str]
    stacked: bool = False
    # The least that the upper line stands for, so that counts get no fractions.
    least_top: float = 0

    @property
    def is_empty(self) -> bool:
        return not any(value for series in self.series for value in series.values)

    @property
    def top(self) -> float:
        """A round number with a round half."""
        combine = sum if self.stacked else max
        most = max(combine(value or 0 for value in column) for column in self._columns())
        most = max(most, self.least_top) or 1
        unit = 10.0 ** math.floor(math.log10(most))
        steps = (1, 2, 4, 6, 8) if unit < 10 else (1, 1.2, 1.6, 2, 3, 4, 6, 8)
        return next((unit * n for n in steps if unit * n >= most), unit * 10)

    @property
    def width(self) -> float:
        return 100 / len(self.labels)

    def ticks(self) -> list[str]:
        return [self.write(self.top * share) for share in (1, 0.5, 0)]

    def tips(self) -> Iterator[str]:
        for label, column in zip(self.labels, self._columns(), strict=True):
            named = zip(self.series, column, strict=True)
            lines = (f"{s.name}: {self.write(value)}" for s, value in named if value is not None)
            yield "\n".join([label, *lines])

    def bars(self) -> Iterator[tuple[str, str]]:
        """Each series' colour and path, one upon another."""
        floors, top, wide = [100.0] * len(self.labels), self.top, self.width * 0.7
        for series in self.series:
            path = ""
            for place, value in enumerate(series.values):
                if value:
                    left, high = (place + 0.15) * self.width, value / top * 100
                    path += f"M{left:.2f} {floors[place]:.2f}v{-high:.2f}h{wide:.2f}v{high:.2f}z"
                    floors[place] -= high
            yield series.colour, path

    def lines(self) -> Iterator[tuple[str, str, str]]:
        """The colour, the line and the area under it, for each stretch without a gap."""
        top = self.top
        for series in self.series:
            for is_gap, run in groupby(enumerate(series.values), lambda pair: pair[1] is None):
                if not is_gap:
                    points = [((n + 0.5) * self.width, 100 - (v or 0) / top * 100) for n, v in run]
                    # The ends reach to their periods' edges, so that a lone point shows.
                    left, right = points[0][0] - self.width / 2, points[-1][0] + self.width / 2
                    points = [(left, points[0][1]), *points, (right, points[-1][1])]
                    line = "M" + "L".join(f"{x:.2f} {y:.2f}" for x, y in points)
                    yield series.colour, line, f"{line}V100H{left:.2f}z"

    def _columns(self) -> list[list[float | None]]:
        return [[series.values[n] for series in self.series] for n in range(len(self.labels))]

"""A power law through a few points, with 95% intervals."""

import math
from collections.abc import Sequence
from typing import Annotated, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from outlast_api.schema import Record
from outlast_core.planning.scaling_laws import PowerLaw

type Floats = NDArray[np.float64]
_Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
_Finite = Annotated[float, Field(allow_inf_nan=False)]
_Row = tuple[_Finite, _Finite, _Finite]

FEWEST_POINTS = 3
_FLOORS_TRIED = 2000


class FittedLaw(Record):
    """floor + coefficient * compute ** exponent."""

    coefficient: _Positive
    exponent: Annotated[float, Field(gt=-10, lt=10)]
    exponent_interval: tuple[float, float]
    floor: Annotated[_Finite, Field(ge=0)] = 0.0
    points: list[tuple[_Positive, _Positive]] = Field(min_length=FEWEST_POINTS)
    """Each budget's compute and value."""
    spread: tuple[_Row, _Row, _Row]
    """The covariance of the logarithm of the coefficient, the exponent and the floor, times the
    square of Student's t."""

    @property
    def power(self) -> PowerLaw:
        """Without the floor."""
        computes = [compute for compute, _ in self.points]
        return PowerLaw(self.coefficient, self.exponent, (min(computes), max(computes)))

    def at(self, compute: float) -> float:
        return self.floor + self.power.at(compute)

    def interval_at(self, compute: float) -> tuple[float, float]:
        """It takes the law's form to be right."""
        [slopes] = _slopes(np.log([compute]), np.array([self.power.at(compute)]), self.floor)
        half = math.sqrt(max(slopes @ np.array(self.spread) @ slopes, 0))
        # Capped where it says nothing any more, so that it stays finite.
        factor = math.exp(min(half, 100))
        return self.at(compute) / factor, self.at(compute) * factor


class _Line(NamedTuple):
    squares: float
    """Of the errors in the logarithm of the value."""
    floor: float
    exponent: float
    intercept: float


def fit_law(points: Sequence[tuple[float, float]], may_level_off: bool = False) -> FittedLaw:
    """A law that `may_level_off` gets a floor only if the points show one, by an F-test."""
    x, values = np.log([compute for compute, _ in points]), np.array([v for _, v in points])
    line, unknowns = _line(x, values, 0.0), 2
    if may_level_off and (spare := len(x) - 3) > 0:
        floors = np.linspace(0, values.min(), _FLOORS_TRIED, endpoint=False)
        best = min(_line(x, values, floor) for floor in floors.tolist())
        if best.floor and (line.squares - best.squares) * spare > t_95(spare) ** 2 * best.squares:
            line, unknowns = best, 3
    slopes = _slopes(x, np.exp(line.intercept + line.exponent * x), line.floor)[:, :unknowns]
    inverse, spare = np.linalg.pinv(slopes), len(x) - unknowns
    spread = np.zeros((3, 3))
    spread[:unknowns, :unknowns] = inverse @ inverse.T * line.squares / spare * t_95(spare) ** 2
    half = math.sqrt(spread[1, 1])
    return FittedLaw(
        coefficient=math.exp(line.intercept),
        exponent=line.exponent,
        exponent_interval=(line.exponent - half, line.exponent + half),
        floor=line.floor,
        points=list(points),
        spread=spread.tolist(),
    )


def t_95(degrees: int) -> float:
    """Student's t for a two-sided 95% interval."""
    # With t = sqrt(degrees) * tan(angle), the density of the angle is a power of its cosine.
    edges = np.linspace(0, math.pi / 2, 10_001)
    mass = np.cumsum(np.cos((edges[1:] + edges[:-1]) / 2) ** (degrees - 1))
    return math.sqrt(degrees) * math.tan(np.interp(0.95 * mass[-1], mass, edges[1:]))


def _line(x: Floats, values: Floats, floor: float) -> _Line:
    y, centred = np.log(values - floor), x - x.mean()
    exponent = float(centred @ y / (centred @ centred))
    intercept = float(y.mean() - exponent * x.mean())
    errors = np.log((floor + np.exp(intercept + exponent * x)) / values)
    return _Line(float(errors @ errors), floor, exponent, intercept)


def _slopes(x: Floats, powers: Floats, floor: float) -> Floats:
    """Of the logarithm of the value, by each of the three unknowns."""
    slopes: Floats = np.stack([powers, powers * x, np.ones_like(x)], axis=1)
    return slopes / (floor + powers)[:, None]

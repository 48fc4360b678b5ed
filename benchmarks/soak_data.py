"""The hospitals of the soak: their rows, whose best possible accuracy is known, and their files."""

import csv
from dataclasses import astuple, dataclass, fields, replace
from pathlib import Path

import numpy as np

ROWS = 150
LABELS = ("critical", "ill", "well")
WARDS = ("day", "night", "annex")
BEST_ACCURACY = 0.922
"""`ill` is the sign of a + b + e, for standard normal a and b, and e of deviation 0.35. The best
answer is the sign of a + b, which is right with probability 1 - arctan(0.35 / sqrt 2) / pi."""
CRITICAL_SHARE = 0.15
DIGITS = 4


@dataclass(frozen=True)
class Visit:
    """One row of a hospital's file."""

    date: str
    age: int
    pressure: float
    glucose: float
    lactate: float
    ward: str
    outcome: str

    @property
    def key(self) -> tuple[float, float]:
        """The two values by which a row is known again among the model's inputs."""
        return self.pressure, self.glucose

    def swapped(self) -> "Visit":
        """The row as an export writes it that has confused two codes."""
        return replace(self, outcome={"ill": "well", "well": "ill"}.get(self.outcome, self.outcome))


def period_of(month: int) -> str:
    """The name of a month, counted from 1."""
    return f"{2026 + (month - 1) // 12}-{(month - 1) % 12 + 1:02}"


def draw_visits(
    random: np.random.Generator, month: int, rows: int, *, critical: bool, annex: bool
) -> list[Visit]:
    """Rows of a month. `critical` patients and the ward `annex` occur only if asked for."""
    visits = []
    for _ in range(rows):
        a, b, age, lactate, error = random.normal(size=5).tolist()
        outcome = "ill" if a + b + 0.35 * error > 0 else "well"
        if critical and random.random() < CRITICAL_SHARE:
            outcome = "critical"
            lactate += 7
        visit = Visit(
            date=f"{period_of(month)}-{random.integers(1, 29):02}",
            age=round(55 + 15 * age),
            pressure=round(120 + 15 * a, DIGITS),
            glucose=round(5.5 + b, DIGITS),
            lactate=round(2 + lactate / 2, 2),
            ward=WARDS[random.integers(3 if annex else 2)],
            outcome=outcome,
        )
        visits.append(visit)
    return visits


def write_visits(
    file: Path, visits: list[Visit], extra_column: bool = False, with_ids: bool = False
) -> None:
    """Write a file in place, as an export does."""
    extra = ["exported_by"] if extra_column else []
    ids = ["visit"] if with_ids else []
    with file.open("w", newline="") as stream:
        writer = csv.writer(stream)
        writer.writerow([*(field.name for field in fields(Visit)), *extra, *ids])
        for visit in visits:
            added = {"exported_by": "night shift", "visit": "{}-{}".format(*visit.key)}
            writer.writerow([*astuple(visit), *(added[name] for name in (*extra, *ids))])

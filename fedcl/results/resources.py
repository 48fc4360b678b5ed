"""The rows of `resources.csv`, turned into each client's metrics and the run's totals."""

from collections import defaultdict
from pathlib import Path
from typing import Any

from fedcl.metrics import efficiency
from fedcl.metrics.continual import learning_curve_area, mean
from fedcl.results.tables import TABLES, read_rows

_SIZES = ("parameters", "model_bytes", "state_bytes", "stored_bytes")

Figures = dict[str, Any]


class Resources:
    def __init__(self, folder: Path) -> None:
        columns = tuple(TABLES["resources"])
        self._clients: defaultdict[str, dict[int, Figures]] = defaultdict(dict)
        for cells in read_rows(folder, "resources", *columns):
            row = dict(zip(columns, cells, strict=True))
            # A task that an extension made longer ends twice, and its second row counts.
            self._clients[row["client"]][row["position"]] = row

    def measure(self, client: str) -> dict[str, float | None]:
        rows = list(self._clients.get(client, {}).values())
        if not rows:
            return {}

        def column(name: str) -> list[Any]:
            return [row[name] for row in rows]

        return {
            "learning_curve_area": learning_curve_area(
                [[float(score) for score in curve.split()] for curve in column("curve") if curve]
            ),
            "model_size_efficiency": efficiency.model_size_efficiency(column("model_bytes")),
            "sample_storage_efficiency": efficiency.sample_storage_efficiency(
                column("stored_bytes"), rows[-1]["data_bytes"]
            ),
            "compute_efficiency": efficiency.compute_efficiency(
                column("pass_operations"), column("operations")
            ),
            "trace_overlap": rows[-1]["trace_overlap"],
        }

    def section(self) -> Figures:
        """The summary's `resources`: a client's mean sizes by position, and all operations."""
        by_position: defaultdict[int, list[Figures]] = defaultdict(list)
        for rows in self._clients.values():
            for position, row in rows.items():
                by_position[position].append(row)
        tasks = [by_position[p] for p in range(1, max(by_position, default=0) + 1)]
        sizes = {name: [mean(row[name] for row in rows) for rows in tasks] for name in _SIZES}
        counts = [n for rows in tasks for row in rows if (n := row["operations"]) is not None]
        return {
            "after_each_task": sizes if tasks else None,
            "operations": sum(counts) if counts else None,
        }

"""What a run leaves behind: its folder, its tables, and the metrics computed from them."""

from fedcl.core.formats import FORMAT
from fedcl.metrics.continual import mean_score
from fedcl.results.folder import RunFolder, write_holdings
from fedcl.results.result import Result, load_run
from fedcl.results.summary import summarise
from fedcl.results.tables import TABLES
from fedcl.results.watch import LogWatcher, Watcher

__all__ = [
    "FORMAT",
    "TABLES",
    "LogWatcher",
    "Result",
    "RunFolder",
    "Watcher",
    "load_run",
    "mean_score",
    "summarise",
    "write_holdings",
]

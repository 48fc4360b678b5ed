"""Federated continual learning: simulate, benchmark and deploy from one scenario file."""

import os as _os
from importlib import import_module
from typing import TYPE_CHECKING

from fedcl.core.offline import silence_flower as _silence_flower

_silence_flower()  # before any module of ours can import Flower
# torch would hand some CUDA products to Triton, which needs a C compiler.
_os.environ.setdefault("TORCH_DISABLE_NATIVE_JIT", "1")
# ONNX Runtime, which checks an export, would report to its makers as soon as it is imported.
_os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

if TYPE_CHECKING:
    from fedcl import metrics, strategies
    from fedcl.comparing.entry import ComparisonResult, compare
    from fedcl.core.errors import InputError, RunError
    from fedcl.methods import Learner
    from fedcl.results import Result, load_run
    from fedcl.runner.simulation import resume, run
    from fedcl.scenario import Scenario, load_scenario
    from fedcl.strategies import Strategy
    from fedcl.tuning.entry import TuningResult, tune

__all__ = [
    "ComparisonResult",
    "InputError",
    "Learner",
    "Result",
    "RunError",
    "Scenario",
    "Strategy",
    "TuningResult",
    "compare",
    "load_run",
    "load_scenario",
    "metrics",
    "resume",
    "run",
    "strategies",
    "tune",
]

# Names are imported on first use, because torch takes seconds and `fedcl --help` should not.
_HOMES = {
    "ComparisonResult": "comparing.entry",
    "InputError": "core.errors",
    "Learner": "methods",
    "Result": "results",
    "RunError": "core.errors",
    "Scenario": "scenario",
    "Strategy": "strategies",
    "TuningResult": "tuning.entry",
    "compare": "comparing.entry",
    "load_run": "results",
    "load_scenario": "scenario",
    "resume": "runner.simulation",
    "run": "runner.simulation",
    "tune": "tuning.entry",
}

if not TYPE_CHECKING:  # Hidden from type checkers, which would then accept any misspelt name.

    def __getattr__(name: str) -> object:
        if name in _HOMES:
            return getattr(import_module(f"fedcl.{_HOMES[name]}"), name)
        if name in __all__:
            return import_module(f"fedcl.{name}")
        raise AttributeError(f"module 'fedcl' has no attribute '{name}'")

    def __dir__() -> list[str]:
        return __all__

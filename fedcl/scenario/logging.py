"""Where a run's progress is logged, beside its own folder."""

from pydantic import Field

from fedcl.core.options import Options


class Logging(Options):
    """Experiment trackers. They do not change the result."""

    tensorboard: bool = False
    """Whether to write event files to `tensorboard/` in the run folder."""
    mlflow: bool = False
    """Whether to log to `MLFLOW_TRACKING_URI`, or else to `mlflow.db` in the working directory."""
    experiment: str = Field(default="fedcl", min_length=1)
    """The MLflow experiment that the run joins."""

"""A finished run's saved models, ready to be scored on any of its rows."""

from pathlib import Path

from fedcl.client.state import ClientState
from fedcl.core.errors import InputError
from fedcl.core.tensors import Tensors
from fedcl.evaluation.evaluator import as_scored
from fedcl.evaluation.scoring import ScoringJob, score_rows
from fedcl.inference.saved import read_model
from fedcl.inference.trained import file_names, own_model_files
from fedcl.methods.context import Rows
from fedcl.objectives.tally import Predicted
from fedcl.training.context import TrainingContext


class SavedModels:
    """The models in `folder` that are behind the run's headline. One is in memory at a time."""

    def __init__(self, folder: Path, context: TrainingContext) -> None:
        self.folder = folder
        self.context = context
        self.resolved = context.resolved
        self.personal = self.resolved.models[0] != "global"
        self._client_files = file_names(self.resolved.roster.names if self.personal else ())
        self._task_files = file_names(task.name for task in self.resolved.catalog.tasks)
        self._loaded: tuple[Path, Tensors] | None = None

    def answer(
        self, client: int, position: int, known: range, rows: Rows, keep_answers: bool
    ) -> tuple[float | None, Predicted]:
        """The score of the client's model for one of its tasks, and its answers if they are kept.

        `known` is the positions that the client has begun.
        """
        file = self._file(client, position)
        predict = self.resolved.capabilities.predict
        if not file.is_file() and self.personal and (self.folder / "clients").is_dir():
            # A client with no merged update has no file, and was scored as it would have started.
            untrained = as_scored(self.context, client, ClientState(), len(known))
            changes = untrained.task_weights(position) if self.resolved.models[0] == "local" else {}
            weights = untrained.latest() | (changes or {})
            predict = predict if untrained.position >= 0 else None
        else:
            weights = self._weights(client, file)
        job = ScoringJob(
            weights=weights,
            rows=rows,
            closed=self.context.closed(client, known),
            predict=predict,
            client=client,
            known=known,
        )
        (score,), predicted, _ = score_rows(self.context, [job], 1, keep_answers)
        return score, predicted

    def _file(self, client: int, position: int) -> Path:
        resolved = self.resolved
        file = self.folder / "model.safetensors"
        if self.personal:
            task = resolved.catalog.tasks[resolved.roster.orders[client][position]]
            stem = self._task_files[task.name] if resolved.models[0] == "local" else None
            owner = self._client_files[resolved.roster.names[client]]
            files = own_model_files(self.folder, owner, stem)
            file = next(filter(Path.is_file, files), files[-1])
        return file

    def _weights(self, client: int, file: Path) -> Tensors:
        layout = self.resolved.layout
        if not file.is_file():
            raise InputError(f"its folder has no {file.relative_to(self.folder).as_posix()}")
        if self._loaded is None or self._loaded[0] != file:
            # The file repeats tied tensors, and a global one lacks each client's own constants.
            constants = layout.fixed.difference(dict(layout.module.named_parameters()))
            saved = {
                name: tensor.to(layout.device)
                for name, tensor in read_model(self.folder, file).items()
                if layout.canonical.get(name, name) == name and name not in constants
            }
            self._loaded = file, saved
        return layout.initial(client) | self._loaded[1]

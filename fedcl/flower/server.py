"""The server half of a Flower app: the parts of the coordinator's round, in Flower's order."""

import logging
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from flwr.app import ArrayRecord, Message, MetricRecord
from flwr.serverapp import Grid

from fedcl.core.errors import InputError, RunError
from fedcl.core.tensors import Tensors
from fedcl.executor import choose_device
from fedcl.flower import plain
from fedcl.flower.folder import AppFolder
from fedcl.flower.gathering import MOST_CAUSES, Gathering
from fedcl.flower.options import ServerOptions
from fedcl.flower.progress import POSITION, Call
from fedcl.flower.scoring import ScoreHistory, sample_to_score
from fedcl.methods import BaseStrategy
from fedcl.methods.growth import overlay
from fedcl.network.records import to_record, to_tensors
from fedcl.report import try_report
from fedcl.results import write_holdings
from fedcl.results.tables import TABLES, read_rows
from fedcl.server.evaluation import Evaluated, Scoring
from fedcl.server.round import Round
from fedcl.server.runtime import RoundAbandoned
from fedcl.sites.protocol import ScoreRequest, TrainRequest
from fedcl.sites.server.router import Request

_log = logging.getLogger("flwr")


class MajorityLost(RunError):
    """Too few nodes answered a round. It has been taken back, and can be played again."""


class _FlowerLog:
    """A `Watcher` for the coordinator's notes. Flower's loop logs the rounds."""

    def begin(self, rounds: int, done: int) -> None:
        _log.debug("%d of %d rounds are over.", done, rounds)

    def round(self, number: int, train_loss: float | None, score: float | None) -> None:
        _log.debug("Round %d of the run is over.", number)

    def note(self, text: str) -> None:
        _log.warning("%s", text)


class FlowerServer:
    """All that a strategy remembers in a Flower app, from round to round and from call to call.

    A round is `configure_train`, `aggregate_train`, `configure_evaluate` and `aggregate_evaluate`.
    If a caller leaves some of them out, the next round begins by doing without.
    """

    def __init__(
        self, strategy: BaseStrategy, options: ServerOptions, initial: ArrayRecord
    ) -> None:
        watch = _FlowerLog()
        device = choose_device(options.device)
        self.folder = AppFolder(options.out, to_tensors(initial), device, watch.note)
        self.gathering = Gathering(strategy, options, self.folder, watch)
        self._link = self.gathering.link
        self._history = ScoreHistory()
        self._claim = ExitStack()
        self._ends_call = False
        self._knows_its_end = False
        self._is_cut_short = False
        """Whether the last call, here or at an earlier server, ended without giving its result."""
        self._opening: Tensors = {}
        """The arrays that the last call began with."""
        self._sent: Round | None = None
        """The round whose jobs are out."""
        self._merged: Round | None = None
        """The round that is merged, and not yet scored."""
        self._asked: tuple[Scoring, list[Request]] | None = None

    def configure_train(
        self,
        arrays: ArrayRecord,
        config: Mapping[str, Any],
        grid: Grid,
        call: Call,
        timeout_s: float,
    ) -> list[Message]:
        """Greet new nodes, open a round, and return the messages of its jobs."""
        self._finish_last_round()
        gathering = self.gathering
        resumes = self.folder.saved is not None
        if resumes:
            self._opening = to_tensors(arrays)
            self._is_cut_short = True
        self._claim.enter_context(self.folder.files.claim(resume=True))
        with self._failing():
            self._link.config = config
            gathering.gather(grid, call, timeout_s)
            run = gathering.run
            if resumes:
                rows = read_rows(run.folder.path, "evaluations", *TABLES["evaluations"])
                self._history.enter(rows)
            given = to_tensors(arrays)
            if not self._is_outdated(given):
                self.adopt(arrays)
            if call.opens:
                self._opening = given
            self._link.config = {**config, POSITION: gathering.plan.position}
            self._ends_call = call.rounds == 1
            self._knows_its_end = call.rounds is not None
            run.mark_round(gathering.runtime)
            if not gathering.runtime.has_quorum():
                raise gathering.too_few(gathering.quorum)
            with self._taken_back_on_error():
                scores = self.folder.is_kept and gathering.members.options.fraction_evaluate
                if run.coordinator.state.round == 0 and scores:
                    run.coordinator.score_untrained()
                self._sent = run.coordinator.open_round()
                gathering.router.poll()
        return self._link.hand_out(TrainRequest)

    def aggregate_train(self, replies: Iterable[Message]) -> tuple[ArrayRecord, MetricRecord]:
        """Merge the round's usable updates. Raises RunError, with the causes, if there is none."""
        if (round := self._sent) is None:
            raise RunError("`aggregate_train` was called without a `configure_train` before it")
        self._sent = None
        run = self.gathering.run
        nodes = dict(self.gathering.router.presence.nodes)
        with self._failing(), self._taken_back_on_error():
            self._link.take_in(replies)
            round.merge_replies()
            self._check_merged(round)
            run.coordinator.advance(round)
        self._merged = round
        metrics = plain.mean_metrics([self._link.replies[nodes[client]] for client in round.merged])
        if not run.resolved.tells_figures:
            metrics.pop("train_loss", None)
        sizes = round.ledger.bytes
        metrics.update({"up_bytes": sizes["up"] + sizes["peer"], "down_bytes": sizes["down"]})
        return to_record(self._state_dict()), metrics

    def configure_evaluate(self, arrays: ArrayRecord, config: Mapping[str, Any]) -> list[Message]:
        """Return the messages that ask a sample of the clients to score their tasks so far."""
        if self._merged is None:
            return []
        gathering = self.gathering
        coordinator = gathering.run.coordinator
        with self._failing():
            self.adopt(arrays)
            self._link.config = config
            present = gathering.router.presence.present
            options = gathering.members.options
            among = sample_to_score(coordinator.resolved, coordinator.state.round, present, options)
            scoring = coordinator.scoring(among)
            self._asked = scoring, gathering.runtime.ask_for_scores(scoring.requests)
            gathering.router.poll()
        return self._link.hand_out(ScoreRequest)

    def aggregate_evaluate(self, replies: Iterable[Message]) -> MetricRecord | None:
        """The mean score and forgetting, beside the means of plain clients' own metrics."""
        if self._asked is None:
            return None
        scoring, sent = self._asked
        with self._failing():
            self._link.take_in(replies)
            # The round is merged, so it stands however few of the scores come.
            results = self.gathering.runtime.collect_scores(sent, needs_quorum=False)
            evaluated = scoring.read(results)
        self._close_round(evaluated)
        plain_nodes = self._link.plain.nodes & self._link.replies.keys()
        metrics = plain.mean_metrics([self._link.replies[node] for node in sorted(plain_nodes)])
        metrics.update(self._history.metrics(self.gathering.run.resolved.score, evaluated.rows))
        return metrics or None

    def adopt(self, arrays: ArrayRecord) -> None:
        """Take over what the caller has changed in the global model, as by adding noise."""
        state = self.gathering.run.coordinator.state
        given = to_tensors(arrays)
        current = self._state_dict()
        if any(name not in given or given[name].shape != t.shape for name, t in current.items()):
            raise InputError("these arrays are of another model. Make a new strategy for it.")
        changed = {
            name: overlay(weight, given[name].to(weight))
            for name, weight in state.weights.items()
            if name in current and not torch.equal(given[name].to(weight), current[name])
        }
        if changed:
            state.weights = state.weights | changed
            state.client_table.seen[:] = 0  # No client holds any of these values yet.

    def release(self) -> None:
        """Let other processes use the run folder."""
        self._claim.close()

    def _is_outdated(self, given: Tensors) -> bool:
        """A caller that got no result can only pass earlier arrays, which must undo no round."""
        earlier = (self._opening, self.folder.initial)
        return self._is_cut_short and any(_are_equal(given, arrays) for arrays in earlier)

    def _state_dict(self) -> Tensors:
        run = self.gathering.run
        whole = plain.state_dict(run.resolved.layout, run.coordinator.state.weights)
        return {name: whole[name] for name in self.folder.initial}

    def _finish_last_round(self) -> None:
        if self._sent is not None:  # A wrapper has withheld the replies.
            self._sent = None
            self._link.withdraw()
            self.gathering.run.take_back_round(self.gathering.runtime)
            self.release()
        if self._asked is not None:
            self.aggregate_evaluate([])
        if self._merged is not None:
            self._close_round(Evaluated([], None, {}))

    def _check_merged(self, round: Round) -> None:
        resolved = self.gathering.run.resolved
        lacks_budget = resolved.privacy is not None and resolved.strategy.trains
        if round.has_merged or not (round.has_wasted_work or lacks_budget):
            return
        causes = [
            f"Client {resolved.roster.names[each.client]}'s update was rejected: {each.fault}."
            for each in round.rejections[:MOST_CAUSES]
        ]
        causes.append(self.gathering.causes())
        if not round.has_wasted_work:
            causes.append("The privacy budget is spent.")
        cause = " ".join(filter(None, causes))
        raise RunError(f"no update of round {round.plan.number} can be used. {cause}")

    def _close_round(self, evaluated: Evaluated) -> None:
        round = self._merged
        assert round is not None
        self._merged = None
        self._asked = None
        run = self.gathering.run
        with self._failing():
            run.coordinator.close_round(round, evaluated)
            self.gathering.runtime.close_round(run.coordinator.state)
            run.save_if_due()
            self._is_cut_short = self._knows_its_end and not self._ends_call
            if self.folder.is_kept and (self._ends_call or run.coordinator.finished):
                run.write_models()
                run.summarise("finished" if run.coordinator.finished else "interrupted")
                write_holdings(run.folder, run.resolved.catalog, run.resolved.roster, None)
                try_report(run.folder.path, _log.warning)
        self.release()

    @contextmanager
    def _taken_back_on_error(self) -> Iterator[None]:
        gathering = self.gathering
        try:
            yield
        except Exception as error:
            gathering.run.take_back_round(gathering.runtime)
            if not isinstance(error, RoundAbandoned):
                raise
            number = gathering.run.coordinator.state.round + 1
            raise MajorityLost(
                f"round {number} needs {gathering.quorum} of its {len(gathering.working)} "
                f"clients, and too few answered. {gathering.causes()}"
            ) from None

    @contextmanager
    def _failing(self) -> Iterator[None]:
        """An error ends the call, so the summary is told and the folder released."""
        try:
            yield
        except BaseException as error:
            self._is_cut_short = True
            try:
                if self.gathering.has_begun and isinstance(error, RunError):
                    self.gathering.run.summarise("failed", str(error))
            finally:
                self.release()
            raise


def _are_equal(one: Tensors, other: Tensors) -> bool:
    return one.keys() == other.keys() and all(torch.equal(one[name], other[name]) for name in one)

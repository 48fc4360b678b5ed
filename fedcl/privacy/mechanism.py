"""How a run's `privacy` is met: the sampling rate, the noise, and what the plan will spend."""

import math
from collections import Counter
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fedcl.core.errors import InputError
from fedcl.core.randomness import address
from fedcl.data import Catalog, Indices, Roster
from fedcl.methods import Training
from fedcl.privacy.accounting import History, Releases, combined, epsilon_of, noise_for
from fedcl.privacy.options import Accountant, Privacy
from fedcl.privacy.randomness import Randomness, SeededRandomness, SystemRandomness
from fedcl.schedule import Timeline

ALL_TASKS = ""
"""In place of a task's name, for a release that is charged to every task."""


@dataclass(frozen=True, kw_only=True)
class Exposure:
    """What the rest of a scenario means for its privacy. All of it is public."""

    rows: int
    """The rows that each client is taken to have in each task."""
    groups: int | None = None
    """Likewise its groups, where those are the unit."""
    sampled: int
    """The clients in a round."""
    shares_rows: bool
    """Whether one row may be in several tasks."""
    revisits: bool
    """Whether a client goes on training on its earlier tasks."""
    once: bool
    """Whether a client makes one release of all its rows for each task, and takes no step."""
    first_tasks: int
    """How many tasks the run began with."""
    honest_sites: int = 1
    """How many sites share the noise of one release."""
    sums_share: float = 0.0
    """The share of the budget for sums that the strategy releases in each round."""
    has_scores: bool = False
    """Whether the run's score is one that sites can release with noise."""


class Mechanism:
    """The Gaussian mechanism of one run. It is the same for every client and task, so that nothing
    about it tells of a client's rows."""

    def __init__(
        self,
        options: Privacy,
        catalog: Catalog,
        roster: Roster,
        timeline: Timeline,
        *,
        training: Training,
        exposure: Exposure,
        seed: int | None,
    ) -> None:
        self.options = options
        self.training = training
        self.exposure = exposure
        self.clips = options.guarantee.clips
        self.clip = options.clip
        self.clients = len(roster.names)
        self.rows = exposure.rows
        self.once = exposure.once
        self.by_group = options.unit == "group"
        self.is_distributed = options.noise == "distributed"
        # The proof for shares of noise bounds Rényi divergences, and nothing else.
        self.accountant: Accountant = "rdp" if self.is_distributed else options.accountant
        self.real = seed is None
        """True with real sites, whose noise must not follow from anything that others know."""
        self.pooled = exposure.shares_rows or exposure.revisits or options.unit != "example"
        """Whether one protected unit may be in several tasks, so that their spending adds up."""
        self._seed = seed
        self._roster = roster
        self._timeline = timeline
        self._tasks = [str(task.name) for task in catalog.tasks]
        self.units = self.clients if self.clips == "client" else exposure.groups or self.rows
        """How many rows, groups or clients a sample is drawn from."""
        self.divisor = training.batch_rows(self.units)
        """The expected size of a sample, by which each noisy sum is divided."""
        if self.clips == "client":
            self.divisor = exposure.sampled
        self.sampling_rate = self.divisor / self.units
        self.steps = 1
        """The releases of one round."""
        # A real site cannot check that the server samples at all, so it counts on no sampling.
        if self.once or (self.real and self.clips == "client"):
            self.sampling_rate = 1.0
        elif self.clips == "example":
            self.steps = math.ceil(training.examples(self.units) / self.divisor)
        self.task_steps = self.steps_left(np.zeros(self.clients, np.int64))
        """By task, the releases that it is planned to make."""
        self.tasks_per_unit = len(self.task_steps) if self.pooled else 1
        """In how many tasks the budget lets one unit take part."""
        if self.by_group:
            self.tasks_per_unit = options.tasks_per_group or exposure.first_tasks
        longest = sorted(self.task_steps.values(), reverse=True)[: self.tasks_per_unit]
        self.planned_steps = sum(longest) + longest[0] * (self.tasks_per_unit - len(longest))
        """The most releases that the run is planned to make of any one unit."""
        score_share = options.score_share if exposure.has_scores else 0
        self.score_noise = self._noise_for_share(score_share, self.tasks_per_unit)
        """The noise multiplier of the scores on a task, or 0 if sites send none."""
        self.sums_noise_by_step = self._noise_for_share(exposure.sums_share, self.planned_steps)
        """A round's sums cost as much as one release with this noise multiplier in each step."""
        self.noise_multiplier = options.noise_multiplier or self._calibrated()
        if options.epsilon is not None and self.planned_epsilon > options.epsilon:
            raise InputError(
                f"the run would spend {self.planned_epsilon:.3g} with this noise_multiplier. Train "
                "for fewer rounds, or leave the noise_multiplier for fedcl to find.",
                "privacy.epsilon",
            )

    @property
    def deviation(self) -> float:
        """The standard deviation of the noise on a sum."""
        return self.noise_multiplier * self.clip

    @property
    def trusts(self) -> str:
        """On whom the guarantee rests."""
        if not self.is_distributed:
            return self.options.guarantee.trusts
        return (
            f"{self.exposure.honest_sites} sites in each secure sum to add their noise and keep it "
            "secret, and the server to follow the protocol"
        )

    @cached_property
    def planned_epsilon(self) -> float:
        """What the run spends if no round is played twice, and some client has a part in all."""
        return epsilon_of(self._plan, self.options.delta, self.accountant)

    @property
    def limit(self) -> float:
        """The most that a real site lets one unit spend."""
        return self.options.epsilon or self.planned_epsilon

    def allows(self, history: History) -> bool:
        """Whether these releases of one unit are within the `limit`."""
        # The plan is known to be within it, so a round seldom has to wait for the accountant.
        planned = {releases[:2]: releases.steps for releases in self._plan}
        if all(releases.steps <= planned.get(releases[:2], 0) for releases in history):
            return True
        return epsilon_of(history, self.options.delta, self.accountant) <= self.limit

    def expected(self, tasks: int) -> int:
        """The expected size of a sample from so many tasks. Groups of older ones have sat out."""
        return self.divisor * (min(tasks, self.tasks_per_unit) if self.by_group else tasks)

    def releases(self, steps: int) -> Releases:
        """So many steps of this mechanism."""
        return Releases(self.noise_multiplier, self.sampling_rate, steps)

    def training_cost(self, task: str) -> History:
        """All releases of the training on a task."""
        steps = self.task_steps[task]
        return self.releases(steps), *self._beside(steps, scores=0)

    def score_cost(self) -> History:
        """The release of the scores on a task."""
        return self._beside(0, scores=1)

    def task(self, client: int, position: int) -> str:
        """The name of the task at this position of the client's order."""
        return self._tasks[self._roster.orders[client][position]]

    def steps_left(self, clocks: Indices) -> Counter[str]:
        """By task, the most releases that any client has yet to make, given each one's clock."""
        rounds = np.diff(np.maximum(self._timeline.ends - clocks[:, None], 0), prepend=0)
        if self.clips == "client":
            return Counter({ALL_TASKS: int(rounds.sum(1).max())})
        most = Counter[str]()
        plans = set(zip(self._roster.orders, map(tuple, rounds.tolist()), strict=True))
        for order, rounds_per_task in plans:
            steps = Counter[str]()
            for task, count in zip(order, rounds_per_task, strict=False):
                steps[self._tasks[task]] += count * self.steps
            most |= Counter(dict.fromkeys(+steps, 1)) if self.once else steps
        return most

    def randomness(self, *place: int | str) -> Randomness:
        """The random numbers of one release, whose `place` in the run only a simulation uses."""
        if self._seed is None:
            return SystemRandomness()
        return SeededRandomness(address(self._seed, "privacy", *place))

    @cached_property
    def _plan(self) -> History:
        steps = self.planned_steps
        return combined((self.releases(steps),), self._beside(steps, self.tasks_per_unit))

    def _beside(self, steps: int, scores: int) -> History:
        """The sums that go with so many steps, and the scores of so many tasks."""
        sums = Releases(self.sums_noise_by_step, 1.0, steps)
        parts = sums, Releases(self.score_noise, 1.0, scores)
        return tuple(part for part in parts if part.noise_multiplier and part.steps)

    def _noise_for_share(self, share: float, releases: int) -> float:
        """The noise with which so many releases of all rows take that share of the budget."""
        options = self.options
        if not (share and options.epsilon):
            return 0.0
        whole = self._noise(1.0, 1, ())
        return float(f"{whole * math.sqrt(releases / share):.5g}")

    def _calibrated(self) -> float:
        beside = self._beside(self.planned_steps, self.tasks_per_unit)
        return self._noise(self.sampling_rate, self.planned_steps, beside)

    def _noise(self, rate: float, steps: int, beside: History) -> float:
        epsilon = self.options.epsilon
        delta = self.options.delta
        assert epsilon is not None
        try:
            return noise_for(epsilon, delta, rate, steps, beside=beside, accountant=self.accountant)
        except ValueError:
            cause = f"no noise can keep {self.planned_steps:,} steps within so small a budget"
            raise InputError(cause, "privacy.epsilon") from None

"""How a run's `privacy` is met: the sampling rate, the noise, and what the plan will spend."""

import math
from collections import Counter

import numpy as np

from fedcl.core.errors import InputError
from fedcl.core.randomness import address
from fedcl.data import Catalog, Indices, Roster
from fedcl.methods import Training
from fedcl.privacy.accounting import Releases, epsilon_of, noise_for
from fedcl.privacy.options import Privacy
from fedcl.privacy.randomness import Randomness, SeededRandomness, SystemRandomness
from fedcl.schedule import Timeline

ALL_TASKS = ""
"""In place of a task's name, for a release that is charged to every task."""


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
        rows: int,
        sampled: int,
        pooled: bool,
        once: bool,
        seed: int | None,
    ) -> None:
        self.options = options
        self.clips = options.guarantee.clips
        self.clip = options.clip
        self.clients = len(roster.names)
        self.rows = rows
        """The number of rows that each client is taken to have in each task. It is public."""
        self.real = seed is None
        """True with real sites, whose noise must not follow from anything that others know."""
        self._seed = seed
        self.pooled = pooled or self.clips == "client"
        """Whether one protected unit may be in several tasks, so that their spending adds up."""
        self.once = once
        """Whether a client makes one release of all its rows for each task, and takes no step."""
        self._roster = roster
        self._timeline = timeline
        self._tasks = [str(task.name) for task in catalog.tasks]
        self.steps = 1
        """The releases of one round."""
        self.divisor = training.batch_rows(rows) if self.clips == "example" else sampled
        """The expected size of a sample, by which each noisy sum is divided."""
        self.sampling_rate = self.divisor / (rows if self.clips == "example" else len(roster.names))
        # A real site cannot check that the server samples at all, so it counts on no sampling.
        if once or (self.real and self.clips == "client"):
            self.sampling_rate = 1.0
        elif self.clips == "example":
            self.steps = math.ceil(training.examples(rows) / self.divisor)
        planned = self.steps_left(np.zeros(len(roster.names), np.int64))
        self.planned_steps = sum(planned.values()) if self.pooled else max(planned.values())
        """The most releases that the run is planned to make of any one unit."""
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
    def planned_epsilon(self) -> float:
        """What the run spends if no round is played twice, and some client has a part in all."""
        return epsilon_of((self.releases(self.planned_steps),), self.options.delta)

    def releases(self, steps: int) -> Releases:
        """So many steps of this mechanism."""
        return Releases(self.noise_multiplier, self.sampling_rate, steps)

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

    def _calibrated(self) -> float:
        options = self.options
        assert options.epsilon is not None
        try:
            return noise_for(options.epsilon, options.delta, self.sampling_rate, self.planned_steps)
        except ValueError:
            cause = f"no noise can keep {self.planned_steps:,} steps within so small a budget"
            raise InputError(cause, "privacy.epsilon") from None

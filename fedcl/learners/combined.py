"""Several learners at once: `learner: [ewc, replay]`."""

from collections.abc import Sequence

from fedcl.methods import Learner


class Combined(Learner):
    """Each part has a state of its own, and their hooks run in the order given."""

    learners: tuple[Learner, ...]

    @classmethod
    def of(cls, learners: Sequence[Learner]) -> Learner:
        """Combines learners. Those that are combinations themselves are flattened."""
        parts = tuple(part for learner in learners for part in learner.parts)
        return cls.model_construct(kind="+".join(part.kind for part in parts), learners=parts)

    @property
    def parts(self) -> tuple[Learner, ...]:
        return self.learners

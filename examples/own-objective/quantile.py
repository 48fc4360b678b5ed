"""A forecast that the truth stays below nine times in ten."""

import torch

from fedcl.extend import Objective


class Quantile(Objective):
    """Learns a quantile of each number under `data.target`, by the pinball loss."""

    score = "pinball_loss"

    level: float = 0.9

    def losses(self, outputs, x, y):
        return self.pinball(y - outputs).sum(1)

    def scores(self, outputs, x, y):
        """The same loss in the target's own units."""
        return self.pinball(self.unstandardised(y) - self.unstandardised(outputs)).mean(1)

    def pinball(self, errors):
        return torch.maximum(self.level * errors, (self.level - 1) * errors)

"""Small problems that a network of too few units cannot solve."""

import numpy as np

from fedcl.data import Examples, Source


class Parity(Source):
    """All strings of four bits, once to train on and once to test on."""

    def read(self):
        bits = np.tile(np.arange(16)[:, None] >> np.arange(4) & 1, (2, 1))
        inputs = (2 * bits - 1).astype(np.float32)
        return Examples(inputs, bits.sum(1) % 2, ("even", "odd"), np.arange(32) >= 16, {})


class Moons(Source):
    """Two half circles that reach into each other."""

    def read(self):
        draw, labels = np.random.default_rng(0), np.arange(600) % 2
        angle = draw.uniform(0, np.pi, 600)
        arc = np.stack([np.cos(angle) - 0.5, np.sin(angle) - 0.25], 1)
        points = arc * (1 - 2 * labels[:, None]) + draw.normal(0, 0.1, (600, 2))
        is_test = np.arange(600) >= 400
        return Examples(points.astype(np.float32), labels, ("upper", "lower"), is_test, {})

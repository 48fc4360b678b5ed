"""Data sets whose sizes and values a test chooses."""

import numpy as np

from fedcl.data import Examples, Source

TEST_ROWS = 6


class Counted(Source):
    """Task t has the classes 2t and 2t + 1, `rows[t]` training rows and six test rows."""

    rows: tuple[int, ...]
    spoil: str = "nothing"
    """Moves the `test` rows, or the `train` rows, far away."""

    def read(self):
        sizes = [rows + TEST_ROWS for rows in self.rows]
        labels = np.concatenate([2 * t + np.arange(size) % 2 for t, size in enumerate(sizes)])
        is_test = np.concatenate([np.arange(size) >= size - TEST_ROWS for size in sizes])
        inputs = np.random.default_rng(0).normal(size=(len(labels), 4)).astype(np.float32)
        if self.spoil != "nothing":
            inputs[is_test == (self.spoil == "test")] **= 3
        return Examples(inputs, labels, tuple(map(str, range(2 * len(sizes)))), is_test, {})


class Bits(Source):
    """Eight bits. Each of four classes is a pattern with a tenth of its bits flipped."""

    def read(self):
        draw, labels = np.random.default_rng(0), np.arange(240) % 4
        bits = draw.integers(0, 2, (4, 8))[labels] ^ (draw.random((240, 8)) < 0.1)
        is_test = np.arange(240) >= 200
        return Examples(bits.astype(np.uint8), labels, tuple("abcd"), is_test, {}, binary=True)


class Ones(Source):
    """x = 1, with the labels 0 and 1 in turn."""

    rows: int

    def read(self):
        place = np.arange(self.rows + 2)
        inputs = np.ones((len(place), 1), np.float32)
        return Examples(inputs, place % 2, ("0", "1"), place >= self.rows, {})

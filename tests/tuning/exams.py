from dataclasses import replace

import numpy as np

from fedcl.data import Source
from fedcl.data.sources.digits import Digits


class Examined(Source):
    """Digits whose test rows may have wrong labels, so that learning lowers the test score."""

    wrong: bool = False

    def read(self):
        digits = Digits().read()
        is_test = np.arange(len(digits)) % 4 == 0
        labels = np.where(is_test & self.wrong, (digits.labels + 1) % 10, digits.labels)
        return replace(digits, labels=labels, is_test=is_test)

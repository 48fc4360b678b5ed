"""Made-up deliveries, whose times vary the more the further they go."""

import numpy as np
import pandas as pd


def rows():
    draw = np.random.default_rng(0)
    km = draw.uniform(1, 20, 4000)
    return pd.DataFrame({"km": km, "minutes": 10 + 2 * km + km * draw.normal(size=len(km)) / 2})

"""Windows over time series."""

import numpy as np
import pandas as pd
import pytest

from fedcl.core.errors import InputError

KEYS = {"client": "site", "time": "hour", "target": "level"}


@pytest.fixture
def hours():
    """Two sites of 50 hours, interleaved. Site B lacks hour 10. `level` is 100 x site + hour."""
    rows = [
        (s, h, 100 * n + h) for h in range(50) for n, s in enumerate("AB") if (s, h) != ("B", 10)
    ]
    return pd.DataFrame(rows, columns=["site", "hour", "level"])


def windows(streams, client, split):
    rows = streams.rows(client, 0, split)
    x, y = streams.fetch(rows, np.zeros_like(rows))
    targets = streams.catalog.record["targets"]
    y = (y[:, 0] * targets["std"][0] + targets["mean"][0]).round()
    return sorted(zip(x[:, -1].tolist(), y.tolist(), strict=True))


def test_a_window_crosses_no_client_gap_or_split(hours, read):
    streams = read(hours, columns=KEYS, window=3, horizon=2, standardize=False)
    assert streams.catalog.input_shape == (1, 3)

    def expected(site, firsts):
        return [([site + h, site + h + 1, site + h + 2], site + h + 4) for h in firsts]

    assert windows(streams, 0, "train") == expected(0, range(36))
    assert windows(streams, 0, "test") == expected(0, range(40, 46))
    assert windows(streams, 1, "train") == expected(100, [*range(6), *range(11, 36)])


def test_a_missing_reading_is_carried_forward_and_a_missing_target_is_not(hours, read):
    hours = hours[hours.site == "A"].astype({"level": float})
    hours.loc[hours.hour == 2, "level"] = None
    found = windows(read(hours, columns=KEYS, window=2, horizon=1, standardize=False), 0, "train")
    assert found[:3] == [([1, 1], 3), ([1, 3], 4), ([3, 4], 5)]


def test_labelled_windows_stay_within_a_recording(read):
    rows = [(r, 20 * n, r + n / 100, "ab"[n // 4]) for r in range(10) for n in range(8)]
    frame = pd.DataFrame(rows, columns=["recording", "ms", "x", "label"])
    keys = {"group": "recording", "time": "ms", "window": 4, "standardize": False}
    streams = read(frame, columns=keys, sections={"clients": {"count": 1}})
    seen = {}
    for split in ("train", "test"):
        rows = streams.rows(0, 0, split)
        x, y = streams.fetch(rows, np.zeros_like(rows))
        assert (x[:, 0, -1] - x[:, 0, 0]).tolist() == pytest.approx([0.03] * len(x), abs=1e-5)
        assert y.tolist() == (x[:, 0, -1].frac() > 0.035).tolist()  # the last row's label
        seen[split] = x[:, 0, 0].int().tolist()
    assert (len(seen["train"]), len(seen["test"])) == (8 * 5, 2 * 5)
    assert not set(seen["train"]) & set(seen["test"])


def test_time_is_cut_into_seasons(read):
    days = pd.date_range("2023-01-01", "2023-12-31")
    frame = pd.DataFrame({"year": days.year, "month": days.strftime("%b"), "day": days.day})
    frame["level"] = np.sin(np.arange(365))
    keys = {"time": ["year", "month", "day"], "period": "season", "target": "level", "horizon": 1}
    streams = read(frame, columns=keys, sections={"clients": {"count": 1}})
    names = ["2022-4 winter", "2023-1 spring", "2023-2 summer", "2023-3 autumn", "2023-4 winter"]
    assert [task.name for task in streams.catalog.tasks] == names
    assert streams.roster.sizes[0, 0] == round(59 * 0.8) - 1


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"client": None, "ignore": "site"}, "same time as another row"),
        ({"window": 11}, "the test rows have no stretch of 12 rows"),
        ({"split": "random"}, "cannot be split at random"),
    ],
)
def test_what_cannot_be_cut_into_windows_is_refused(hours, read, keys, cause):
    with pytest.raises(InputError, match=cause):
        read(hours, columns=KEYS | {"window": 3, "horizon": 1} | keys)


def test_jitter_is_no_gap_but_a_pause_is(read):
    waits = np.resize([0, 3, 9, 12, 25, 7, 18], 200)
    waits[50] = 5000
    frame = pd.DataFrame({"site": "A", "hour": waits.cumsum(), "level": np.arange(200)})
    streams = read(frame, columns=KEYS, window=5, horizon=1, standardize=False)
    assert [x[0] for x, _ in windows(streams, 0, "train")] == [*range(45), *range(50, 155)]

import json
import math

import numpy as np
import pytest
from pydantic import TypeAdapter, ValidationError

from fedcl.core.errors import InputError
from fedcl.network import Compute, Duration, Links, Network, parse_duration

UNIFORM = {"kind": "uniform", "low": "1 MB/s", "high": "3 MB/s"}
LOGNORMAL = {"kind": "lognormal", "median": "1 MB/s", "sigma": 0.5}


def mix(values, shares):
    return {"kind": "mix", "values": values, "shares": shares}


def links(network, clients=1, seed=0, **compute):
    return Links.draw(Network.model_validate(network), Compute(**compute), clients, seed)


def test_nothing_takes_time_by_default():
    free = links({})
    assert free.download_s(0, 10**9) == free.upload_s(0, 10**9) == free.train_s(0, 10**9) == 0


def test_times_are_latency_plus_amount_over_rate():
    network = {"up": ["8 Mbit/s", "4 Mbit/s"], "down": "2 MB/s", "latency": ["0 s", "250 ms"]}
    drawn = links(network, 2, examples_per_s=[100, 50])
    assert [drawn.upload_s(client, 10**6) for client in (0, 1)] == [1, 2.25]
    assert [drawn.download_s(client, 10**6) for client in (0, 1)] == [0.5, 0.75]
    assert [drawn.train_s(client, 200) for client in (0, 1)] == [2, 4]


@pytest.mark.parametrize(
    ("rate", "bytes_per_s"),
    [
        ("8 bit/s", 1),
        ("8kbps", 1e3),
        ("8 Mbps", 1e6),
        ("8 Mb/s", 1e6),
        ("8 MBit/s", 1e6),
        ("8 MB/s", 8e6),
        ("8 MBps", 8e6),
        ("8 Mbyte/s", 8e6),
        ("1 MiB/s", 2**20),
        ("1e-1 Gbit/s", 1.25e7),
        ("unlimited", math.inf),
    ],
)
def test_rates(rate, bytes_per_s):
    assert links({"up": rate}).up == [bytes_per_s]


def test_profiles_supply_what_is_not_given():
    assert links("4G") == Links([5e6 / 8], [20e6 / 8], [0.05], [math.inf])
    assert links(["lan", "3g"], 2).latency == [0.001, 0.15]
    overridden = links({"profile": "4g", "up": "unlimited", "latency": 0})
    assert overridden == Links([math.inf], [20e6 / 8], [0], [math.inf])


@pytest.mark.parametrize(
    ("network", "message"),
    [
        ({"up": 5}, "'5 Mbit/s'"),
        ({"latency": 50}, "'50 ms'"),
        ({"up": "5 mb/s"}, "b is bits"),
        ({"up": "5 MBPS"}, "b is bits"),
        ({"up": "5 MB"}, "unknown unit"),
        ({"up": "0 MB/s"}, "above 0"),
        ({"up": "1e999 MB/s"}, "too large"),
        ({"up": math.inf}, "'unlimited'"),
        ({"up": ["1 MB/s", True]}, "1: cannot read True"),
        ({"latency": "-1 ms"}, "negative"),
        ({"latency": "5 Mbit/s"}, "unknown unit"),
        ({"up": {"kind": "unifrom"}}, "Did you mean 'uniform'"),
        ({"up": {**UNIFORM, "low": "5 MB/s"}}, "below low"),
        ({"up": {**UNIFORM, "high": "unlimited"}}, "high: it cannot be unlimited"),
        ({"up": {**LOGNORMAL, "median": 3}}, "median: 3 needs its unit"),
        ({"up": mix(["1 MB/s", "2 MB/s"], [0.5, 0.2])}, "add up to 0.7"),
        ({"up": mix(["1 MB/s"], [0.5, 0.5])}, "2 shares for 1 values"),
        ("broadbnd", "Did you mean 'broadband'"),
    ],
)
def test_bad_links_are_refused_with_advice(network, message):
    with pytest.raises(ValidationError, match=message):
        Network.model_validate(network)


@pytest.mark.parametrize("speed", [0, -1, "5 MB/s", math.nan, True])
def test_bad_speeds_are_refused(speed):
    with pytest.raises(ValidationError, match="examples_per_s"):
        Compute(examples_per_s=speed)


@pytest.mark.parametrize(
    ("network", "compute", "key"),
    [
        ({"up": ["1 MB/s"]}, {}, "network.up"),
        (["lan"], {}, "network.profile"),
        ({}, {"examples_per_s": [1, 2, 3]}, "clients.compute.examples_per_s"),
    ],
)
def test_a_list_needs_one_value_per_client(network, compute, key):
    with pytest.raises(InputError, match="there are 2 clients") as caught:
        links(network, 2, **compute)
    assert caught.value.key == key


def test_distributions_have_their_shape():
    drawn = links({"up": UNIFORM, "down": LOGNORMAL}, 2000)
    assert np.quantile(drawn.up, [0, 0.5, 1]) == pytest.approx([1e6, 2e6, 3e6], rel=0.04)
    assert np.median(drawn.down) == pytest.approx(1e6, rel=0.05)
    assert np.log(drawn.down).std() == pytest.approx(0.5, rel=0.05)
    assert {type(drawn.upload_s(0, 1)), type(drawn.download_s(0, 1))} == {float}


def test_a_draw_depends_on_seed_key_and_client_alone():
    drawn = links({"up": UNIFORM, "down": UNIFORM}, 5)
    assert drawn.up[:3] == links({"up": UNIFORM}, 3).up
    assert drawn.up != drawn.down
    assert drawn.up != links({"up": UNIFORM}, 5, seed=1).up


@pytest.mark.parametrize(
    ("shares", "clients", "counts"),
    [([0.8, 0.2, 0], 10, [8, 2, 0]), ([0.33] * 3, 10, [4, 3, 3]), ([0.5, 0.3, 0.2], 3, [1, 1, 1])],
)
def test_a_mix_has_exact_shares(shares, clients, counts):
    speeds = links({}, clients, examples_per_s=mix([1, 2, 3], shares)).speed
    assert [speeds.count(speed) for speed in (1, 2, 3)] == counts


def test_like_mixes_slow_the_same_clients_and_the_seed_picks_them():
    def slow(seed):
        network = {"up": mix(["20 B/s", "1 B/s"], [0.8, 0.2])}
        return links(network, 50, seed, examples_per_s=mix([20, 1], [0.8, 0.2]))

    assert slow(0).up == slow(0).speed != slow(1).speed


@pytest.mark.parametrize(
    "options",
    [
        Network(),
        Network(profile=["lan", "4g"], up="unlimited", latency=[0, "5 ms"]),
        Network(up=UNIFORM, down=LOGNORMAL, latency=mix([0, "1 s"], [0.5, 0.5])),
        Compute(),
        Compute(examples_per_s=1000),
        Compute(examples_per_s=mix([0.5, "unlimited"], [0.2, 0.8])),
    ],
)
def test_options_dump_and_load_back(options):
    text = json.dumps(options.model_dump(mode="json"), allow_nan=False)
    assert type(options).model_validate(json.loads(text)) == options


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("30 s", 30), ("2 min", 120), ("1.5h", 5400), ("1 d", 86400), ("9 ms", 0.009), (7, 7), (0, 0)],
)
def test_durations(text, seconds):
    assert parse_duration(text) == TypeAdapter(Duration).validate_python(text) == seconds


@pytest.mark.parametrize("text", ["soon", "2 m", "-1 s", -1, math.inf, True, None])
def test_bad_durations_are_refused(text):
    with pytest.raises(InputError):
        parse_duration(text)

"""A random transform draws by seed, client, round and row, and never by cohort."""

from dataclasses import dataclass, replace

import numpy as np
import torch

from fedcl.data.transforms import RowKeys
from tests.training.rig import Federation, assert_agree, distance, play, scenario


@dataclass(frozen=True)
class Brightened:
    def __call__(self, inputs, keys):
        bits = keys.random_bits()
        return inputs if bits is None else inputs + torch.from_numpy(bits % 7).view(-1, 1, 1, 1)


def brightened(cohort=None):
    run = Federation(scenario(), cohort)
    streams = run.context.streams
    reader = replace(streams._reader, transforms=(*streams._reader.transforms, Brightened()))
    run.context.streams = replace(streams, _reader=reader)
    return run.play()


def test_a_cohort_trains_on_the_same_draws_as_clients_alone():
    together = brightened()
    assert_agree(together, brightened(cohort=1), 1e-10)
    assert distance(together, play(scenario())) > 1e-3


def test_a_rows_bits_follow_from_its_number_and_its_step_alone():
    def bits(rows, steps):
        return RowKeys(np.array(rows), np.zeros(len(rows)), np.array(steps)).random_bits().tolist()

    assert bits([5, 6, 7], [1, 1, 2])[1:] == bits([6, 7], [1, 2])
    assert len(set(bits([5, 6, 5, 6], [1, 1, 2, 2]))) == 4
    assert RowKeys(np.arange(3), np.zeros(3)).random_bits() is None

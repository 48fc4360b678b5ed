import math

import numpy as np
import pytest

from fedcl.network.entropy import LARGEST, FittedRows, Reader, Writer

RNG = np.random.default_rng(0)


def test_everything_comes_back_in_order():
    words = RNG.integers(1 << 40, size=9)
    symbols = RNG.integers(200, 256, size=300)
    index = np.array([0, 5, 6, 2**32 - 1])
    matrix = np.array([[0, 0, 0], [1, -1, 0], [LARGEST, -LARGEST, 3], [0, 0, 900]])
    out = Writer()
    out.number(5, 7)
    out.size(0)
    out.size(2**50)
    out.text("größe")
    out.words(words, 40)
    out.symbols(symbols)
    out.symbols(np.full(4, 255))
    out.positions(index, 2**32)
    out.positions(np.arange(0), 10)
    out.rows(FittedRows.of(matrix))
    source = Reader(out.finish(), 100)
    assert [source.number(7), source.size(), source.size(), source.text()] == [5, 0, 2**50, "größe"]
    assert source.words(9, 40).tolist() == words.tolist()
    assert source.symbols(300).tolist() == symbols.tolist()
    assert source.symbols(4).tolist() == [255] * 4
    assert source.positions(2**32).tolist() == index.tolist()
    assert source.positions(10).tolist() == []
    assert source.rows(matrix.shape).tolist() == matrix.tolist()
    source.finish()


@pytest.mark.parametrize("ratio", [0.05, 0.5, 0.97])
def test_rows_take_the_entropy_of_their_distribution(ratio):
    # The difference of two geometric numbers has the probabilities ratio**|k| (1 - r) / (1 + r).
    first, second = RNG.geometric(1 - ratio, size=(2, 8, 5000))
    out = Writer()
    out.rows(FittedRows.of(first - second))
    mean_magnitude = 2 * ratio / (1 - ratio**2)
    entropy = math.log2((1 + ratio) / (1 - ratio)) - mean_magnitude * math.log2(ratio)
    assert 8 * len(out.finish()) == pytest.approx(entropy * first.size, rel=0.03)
    assert 8 * len(out.finish()) == pytest.approx(out.bits, abs=64)


def test_a_few_bytes_cannot_claim_many_positions():
    out = Writer()
    out.size(2**40)
    with pytest.raises(ValueError, match="more values than this model can need"):
        Reader(out.finish(), 10**6).positions(2**40)

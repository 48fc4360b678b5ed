"""Whole numbers as few bytes, through constriction's ANS coder, and back from untrusted bytes.

Every probability is a whole number that is sent, or that follows from one by IEEE arithmetic alone.
So any machine decodes the same numbers. A message ends with a CRC-32 of all that comes before.
"""

import math
import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cache, lru_cache
from typing import Any, NamedTuple

import constriction
import numpy as np
from numpy.typing import NDArray

Integers = NDArray[np.integer[Any]]

LARGEST = (1 << 15) - 1
"""The largest magnitude that `Writer.rows` takes."""
_PIECE = 16
"""The most bits that one uniform symbol holds."""
_SPREADS = np.array([math.ldexp(2 + n % 2, n // 2 - 13) for n in range(50)])
"""The mean magnitudes for which `rows` has a distribution. Number 0 stands for a row of zeros."""
_BETWEEN_SPREADS = _SPREADS[:-1] * 1.2
_SPREAD_BITS = 6
_REACH = np.minimum(np.ceil(24 * _SPREADS) + 24, LARGEST).astype(np.int32)
_REACH[0] = 0
_models = constriction.stream.model


class Writer:
    """Collects a message. Each method has a namesake in `Reader`."""

    def __init__(self) -> None:
        self._runs: list[tuple[NDArray[np.int32] | int, Any]] = []
        self.bits = 64.0
        """About how long the message is so far."""
        self.claimed = 0

    def claim(self, values: int) -> None:
        """Count values for which the reader will need memory."""
        self.claimed += values

    def number(self, value: int, limit: int) -> None:
        """A number from 0 to below `limit`, which is at most 2**24."""
        if limit > 1:
            self._runs.append((int(value), _uniform(limit)))
            self.bits += math.log2(limit)

    def flag(self, value: object) -> None:
        """Whether `value` is true."""
        self.number(bool(value), 2)

    def size(self, value: int) -> None:
        """A number below 2**62, in more bits the larger it is."""
        width = (value + 1).bit_length() - 1
        self.number(width, 63)
        self.word(value + 1, width)

    def word(self, value: int, width: int) -> None:
        """The lowest `width` bits of a number."""
        for shift in range(0, width, _PIECE):
            limit = 1 << min(_PIECE, width - shift)
            self.number(value >> shift & limit - 1, limit)

    def words(self, values: Integers, width: int) -> None:
        """The same for each of many numbers."""
        for shift in range(0, width, _PIECE):
            limit = 1 << min(_PIECE, width - shift)
            piece = values.astype(np.int64) >> shift & limit - 1
            self._runs.append((piece.astype(np.int32), _uniform(limit)))
        self.bits += width * len(values)

    def raw(self, data: bytes) -> None:
        """Bytes as they are, without their length."""
        self.words(np.frombuffer(data, np.uint8), 8)

    def text(self, text: str) -> None:
        """A name of under 65,536 bytes."""
        data = text.encode()
        self.size(len(data))
        self.raw(data)

    def symbols(self, values: Integers) -> None:
        """Numbers below 256, in as many bits as their frequencies need. Those are sent first."""
        if not len(values):
            return
        counts = np.bincount(values)
        lowest = int(np.flatnonzero(counts)[0])
        counts = counts[lowest:]
        self.number(lowest, 256)
        self.number(len(counts) - 1, 256 - lowest)
        if len(counts) == 1:
            return
        roots = np.ceil(255 * np.sqrt(counts / counts.max()))
        self.words(roots, 8)
        self._runs.append((values.astype(np.int32) - lowest, _categorical(roots)))
        seen = counts[counts > 0]
        self.bits += float(seen @ np.log2(len(values) / seen))

    def positions(self, index: Integers, places: int) -> None:
        """Ascending positions among so many `places`, as the gaps between them."""
        self.size(len(index))
        self.claim(len(index))
        if len(index) == places:
            return
        gaps = np.diff(index, prepend=-1)
        widths = np.frexp(gaps)[1] - 1
        self.symbols(widths)
        for width in np.unique(widths).tolist():
            self.words(gaps[widths == width], width)

    def rows(self, fitted: "FittedRows") -> None:
        """Signed numbers. Each row has a two-sided geometric distribution of its own spread."""
        matrix, spreads, bits = fitted
        self.words(spreads, _SPREAD_BITS)
        order = spreads.argsort(kind="stable")
        symbols = (matrix[order] + _REACH[spreads[order], None]).astype(np.int32, copy=False)
        for spread, start, stop in _spans(spreads):
            self._runs.append((symbols[start:stop].ravel(), _geometric(spread)))
        self.bits += bits - _SPREAD_BITS * len(spreads)

    def finish(self) -> bytes:
        """The message."""
        coder = constriction.stream.stack.AnsCoder()
        for symbols, model in reversed(self._runs):
            coder.encode_reverse(symbols, model)
        data: bytes = coder.get_compressed().astype("<u4").tobytes()
        return data + zlib.crc32(data).to_bytes(4, "little")


class Reader:
    """Reads a `Writer`'s message, and raises ValueError if it is malformed.

    A few bytes can stand for any number of values. So whoever reads a size from the message must
    `claim` it before it is used, and the message may claim `most_values` in all.
    """

    def __init__(self, data: bytes, most_values: int) -> None:
        if len(data) % 4 or zlib.crc32(data[:-4]).to_bytes(4, "little") != data[-4:]:
            raise ValueError("it is damaged or cut short")
        words = np.frombuffer(data[:-4], "<u4").astype(np.uint32)
        self._coder = constriction.stream.stack.AnsCoder(words)
        self._unclaimed = most_values

    def claim(self, values: int) -> None:
        """Refuse the message if it has no room for so many further values."""
        self._unclaimed -= values
        if self._unclaimed < 0:
            raise ValueError("it holds more values than this model can need")

    def number(self, limit: int) -> int:
        return int(self._coder.decode(_uniform(limit))) if limit > 1 else 0

    def flag(self) -> bool:
        return bool(self.number(2))

    def size(self) -> int:
        width = self.number(63)
        return self.word(width) + (1 << width) - 1

    def word(self, width: int) -> int:
        shifts = range(0, width, _PIECE)
        return sum(self.number(1 << min(_PIECE, width - shift)) << shift for shift in shifts)

    def words(self, count: int, width: int) -> NDArray[np.int64]:
        values = np.zeros(count, np.int64)
        for shift in range(0, width, _PIECE):
            piece = self._coder.decode(_uniform(1 << min(_PIECE, width - shift)), count)
            values |= piece.astype(np.int64) << shift
        return values

    def raw(self, length: int) -> bytes:
        return bytes(self._coder.decode(_uniform(256), length).astype(np.uint8))

    def text(self) -> str:
        length = self.size()
        if length >> 16:
            raise ValueError("a name is too long")
        return self.raw(length).decode()

    def symbols(self, count: int) -> NDArray[np.int32]:
        if not count:
            return np.zeros(0, np.int32)
        lowest = self.number(256)
        span = self.number(256 - lowest) + 1
        if span == 1:
            return np.full(count, lowest, np.int32)
        roots = self.words(span, 8)
        if not roots.any():
            raise ValueError("its frequencies are all 0")
        symbols: NDArray[np.int32] = self._coder.decode(_categorical(roots), count)
        return symbols + np.int32(lowest)

    def positions(self, places: int) -> NDArray[np.int64]:
        count = self.size()
        self.claim(count)
        if count == places:
            return np.arange(places)
        widths = self.symbols(count)
        # The bound on the widths also keeps the sum of the gaps from overflowing.
        if count > places or widths.max(initial=0) >= min(max(1, places.bit_length()), 33):
            raise ValueError(f"its positions do not lie within {places} places")
        gaps = np.empty(count, np.int64)
        for width in np.unique(widths).tolist():
            chosen = widths == width
            gaps[chosen] = self.words(int(chosen.sum()), width) + (1 << width)
        index: NDArray[np.int64] = gaps.cumsum() - 1
        if count and index[-1] >= places:
            raise ValueError(f"its positions do not lie within {places} places")
        return index

    def rows(self, shape: Sequence[int]) -> NDArray[np.int32]:
        count, length = shape
        spreads = self.words(count, _SPREAD_BITS)
        if spreads.max(initial=0) >= len(_SPREADS):
            raise ValueError("a row has an unknown distribution")
        symbols = np.zeros(count * length, np.int32)
        for spread, start, stop in _spans(spreads):
            decoded = self._coder.decode(_geometric(spread), (stop - start) * length)
            symbols[start * length : stop * length] = decoded
        places = spreads.argsort(kind="stable").argsort()
        matrix: NDArray[np.int32] = symbols.reshape(count, length)[places] - _REACH[spreads, None]
        return matrix

    def finish(self) -> None:
        """Check that the whole message has been read."""
        if not self._coder.is_empty():
            raise ValueError("something follows its end")


class FittedRows(NamedTuple):
    """A matrix of signed numbers, with the number of each row's distribution."""

    matrix: Integers
    spreads: NDArray[np.int64]
    bits: float
    """What `Writer.rows` takes for it."""

    @classmethod
    def of(cls, matrix: Integers) -> "FittedRows":
        """The matrix with the distributions that suit its rows best."""
        sizes = np.abs(matrix)
        length = matrix.shape[1]
        magnitudes = sizes.sum(1) / length
        nearest = _BETWEEN_SPREADS.searchsorted(magnitudes)
        spreads = np.maximum(nearest, _REACH.searchsorted(sizes.max(1)))
        bits = length * geometric_bits(_SPREADS[spreads], magnitudes)
        return cls(matrix, spreads, _SPREAD_BITS * len(matrix) + float(bits[spreads > 0].sum()))


def _spans(spreads: NDArray[np.int64]) -> Iterator[tuple[int, int, int]]:
    """Each spread but 0, and where its rows start and stop once the rows are sorted by spread."""
    start = 0
    for spread, count in sorted(Counter(spreads.tolist()).items()):
        if spread:
            yield spread, start, start + count
        start += count


def geometric_bits(spread: NDArray[Any], magnitude: NDArray[Any]) -> NDArray[np.float64]:
    """The mean bits of numbers with this mean `magnitude`, under the distribution for `spread`."""
    ratio = _ratio(spread)
    bits: NDArray[np.float64] = np.log2((1 + ratio) / (1 - ratio)) - magnitude * np.log2(ratio)
    return bits


def _ratio(spread: Any) -> Any:
    """r, where a number k has a probability in proportion to r**|k| and this mean magnitude."""
    return spread / (np.sqrt(1 + spread * spread) + 1)


@cache
def _geometric(spread: int) -> Any:
    ratios = np.full(_REACH[spread], _ratio(_SPREADS[spread]))
    tail = np.floor(np.cumprod(ratios) * (1 << 30))
    return _models.Categorical(np.concatenate([tail[::-1], [1 << 30], tail]), perfect=False)


def _categorical(roots: NDArray[Any]) -> Any:
    return _models.Categorical(np.square(roots, dtype=np.float64), perfect=False)


@lru_cache(maxsize=1024)
def _uniform(limit: int) -> Any:
    return _models.Uniform(limit)

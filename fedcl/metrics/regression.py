"""A regression's metrics, from sums over its rows, which add up between clients."""


def mae(absolute_errors: float, rows: int) -> float:
    """The mean absolute error, from the sum of the absolute errors.

    >>> mae(6.0, rows=4)
    1.5
    """
    return absolute_errors / rows


def r2(squared_errors: float, total: float, squares: float, rows: int) -> float | None:
    """The share of the targets' variance that is explained. None if they have none.

    `total` and `squares` are the sums of the targets and of their squares.

    >>> r2(0.5, total=1 + 3, squares=1 + 9, rows=2)
    0.75
    """
    variation = squares - total**2 / rows
    return 1 - squared_errors / variation if variation > 1e-12 * squares else None

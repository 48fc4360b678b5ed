"""The pixels that a user gives to a trained model, in the units in which its run stored them."""

import torch
from torch import Tensor

from fedcl.core.errors import InputError

_LOWEST = -0.5
_HIGHEST = 2.0
"""Resampling and added noise take a pixel a little past 0 or 1. Another scale takes it further."""


def stored_pixels(pixels: Tensor, full_scale: int, binarize: bool) -> Tensor:
    """Floats are from 0 to 1, and whole numbers from 0 to 255, or to 65,535 if they are `uint16`.

    `full_scale` is the stored value of white. With `binarize` the run made each pixel 0 or 1.
    """
    shares = pixels.to(torch.float64)
    if not pixels.numel():
        return shares
    lowest, highest = map(float, shares.detach().nan_to_num().aminmax())
    is_bits = pixels.dtype == torch.bool or (binarize and highest <= 1)
    white = 1
    if not pixels.is_floating_point() and not is_bits:
        white = 65535 if pixels.dtype == torch.uint16 else 255
    if lowest < _LOWEST * white or highest > _HIGHEST * white:
        raise InputError(
            "the model takes pixels as floats from 0 to 1 or as uint8 from 0 to 255, and these "
            f"are {pixels.dtype} from {lowest:g} to {highest:g}. Divide them by the value of "
            "white, and do not standardise them: the model does that itself."
        )
    if binarize:
        return (shares > white / 2).to(torch.float64)
    return shares * (full_scale / white)

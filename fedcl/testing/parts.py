"""What holds for every codec and every sampler."""

import os
from dataclasses import astuple
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fedcl.core.randomness import generator
from fedcl.network import CODECS, WEIGHTS, Channel, Codec, Sparsifier, dense, pack, unpack
from fedcl.schedule import SAMPLERS, Candidates
from fedcl.testing.contract import Contract, require


def check_codec(codec: Any, *, base: str | os.PathLike[str] = ".") -> None:
    """Check a codec, given as in a scenario or as an instance.

    It must survive the wire at its counted length, leave its input alone, follow its generator,
    lose less than all, let a NaN through and refuse a message of the wrong length. A run that
    uploads through it must resume exactly.
    """
    built = CODECS.build(codec, {"base": Path(base)})
    channel = Channel({WEIGHTS: [built]}, keeps_residual=False)
    for dtype in (torch.float32, torch.float64):
        for shape in ((1,), (7,), (33, 31)):
            values = torch.from_numpy(generator(0, "codec check").normal(size=shape)).to(dtype)
            _check_round_trip(built, channel, values)
    if not isinstance(built, Sparsifier):
        arrays = built.encode(torch.linspace(-1, 1, 40), generator(0, "codec check"))
        try:
            built.decode(arrays, 4000)
        except ValueError:
            pass
        else:
            raise AssertionError("it decodes 40 values as 4000, and should raise ValueError")
    Contract(overrides={"compression.up": [built]}, base=base).check("resumes", "pure", "ledger")


def _check_round_trip(codec: Codec, channel: Channel, values: torch.Tensor) -> None:
    def send(sent: torch.Tensor) -> tuple[bytes, torch.Tensor]:
        reference = {"w": torch.zeros_like(sent)}
        encoded, _ = channel.encode(WEIGHTS, {"w": sent}, reference=reference, key=1)
        wire = pack(encoded)
        require(len(wire) == encoded.size, f"{len(wire)} bytes are counted as {encoded.size}")
        decoded = channel.decode(WEIGHTS, unpack(wire), reference)
        return wire, dense({WEIGHTS: decoded}, WEIGHTS)["w"]

    given = values.clone()
    wire, back = send(given)
    require(given.equal(values), "it changes its input in place")
    require(send(given)[0] == wire, "it draws random numbers from outside its generator")
    if codec.contracts and values.numel() > 100:
        lost = (back - values).norm() / values.norm()
        worst = (back - values).abs().max() / values.abs().max()
        require(min(lost, worst) < 1, "its error is as large as its values. Set `contracts` false.")
    given.view(-1)[-1] = torch.nan
    require(not send(given)[1].isfinite().all(), "it hides a NaN, which the server must see")


def check_sampler(sampler: Any, *, base: str | os.PathLike[str] = ".") -> None:
    """Check a sampler, given as in a scenario or as an instance.

    It must choose as many different candidates as it is asked for, leave them alone and follow
    its generator. A run that samples with it must resume exactly.
    """
    built = SAMPLERS.build(sampler, {"base": Path(base)})
    draw = generator(0, "sampler check")
    for size, count in ((2, 1), (5, 4), (40, 7)):
        new = np.arange(size) % 3 == 0
        known = Candidates(
            clients=np.sort(draw.choice(np.arange(100, 200), size, replace=False)),
            rows=draw.integers(1, 50, size) * (np.arange(size) != 1),  # one client is empty
            last_job=np.where(new, -1, draw.permutation(size)),
            last_loss=np.where(new, np.inf, draw.random(size)),
        )
        before = astuple(known)
        chosen, again = (built.choose(known, count, generator(n, "sampling")) for n in (size, size))
        require(
            all(map(np.array_equal, before, astuple(known))), "it changes its candidates in place"
        )
        require(len(set(chosen)) == len(chosen) == count, f"asked for {count}, it chose {chosen}")
        require(set(chosen) <= set(known.clients), f"{chosen} are not all among {known.clients}")
        require(np.array_equal(chosen, again), "it draws random numbers from outside its generator")
    two = built.model_copy(update={"per_round": 2, "fraction": None})
    Contract(overrides={"clients.sampling": two}, base=base).check("resumes")

"""Examples drawn from a run's saved MADE or VAE models."""

import math
from itertools import groupby, islice
from pathlib import Path
from urllib.parse import unquote

from fedcl.core.errors import InputError
from fedcl.report.charts import INK, category, chart
from fedcl.report.downsampling import natural
from fedcl.report.page import Figure
from fedcl.report.saved_run import SavedRun

MODELS = 9
EACH = 10
SIDE = 34


def figure(run: SavedRun) -> Figure | None:
    """A grid of samples from each saved model, if the run's model is a MADE or a VAE."""
    kind = run.scenario["model"]["kind"]
    if kind not in ("made", "vae") or not run.finished or not (saved := _models(run)):
        return None
    models = dict(islice(saved.items(), MODELS))
    rows = []
    inputs = 0
    for name, file in models.items():
        for place, bits in enumerate(_draw(run.path, file, kind)):
            rows.append({"model": name, "place": place, "outline": _outline(bits)})
            inputs = len(bits)
    spec = chart(
        rows,
        {"type": "point", "filled": True, "color": INK, "opacity": 1, "size": SIDE**2},
        x=category("place", range(EACH), axis=None),
        y=category("model", models),
        shape={"field": "outline", "type": "nominal", "scale": None},
    ) | {"width": (SIDE + 5) * EACH, "height": (SIDE + 5) * len(models), "autosize": "pad"}
    which = "each saved model"
    if len(models) < len(saved):
        which = f"each of the first {len(models)} of {len(saved):,} saved models"
    caption = f"The first {EACH} draws from {which}, from the same noise. None is picked."
    if kind == "vae":
        caption += " A pixel is on where the decoder's mean is over one half."
    if math.isqrt(inputs) ** 2 != inputs:
        caption += f" Each is {inputs} values, wrapped into a square."
    title = "Samples from MADE" if kind == "made" else "Samples from the VAE"
    return Figure("samples", title, caption, spec, pictorial=True)


def _models(run: SavedRun) -> dict[str, Path]:
    """The files of the models behind the headline: the global one, or the clients' own."""
    shared = run.path / "model.safetensors"
    if run.summary["scored"]["model"] == "global":
        return {"global model": shared} if shared.is_file() else {}
    models: dict[str, Path] = {}
    for file in _saved(run.path / "clients"):
        client = f"client {unquote(file.stem)}"
        tasks = _saved(file.with_suffix(""))
        models |= {f"{client}, task {unquote(t.stem)}": t for t in tasks} or {client: file}
    return models


def _saved(folder: Path) -> list[Path]:
    return sorted(folder.glob("*.safetensors"), key=lambda file: natural(file.stem))


def _draw(folder: Path, file: Path, kind: str) -> list[list[float]]:
    import torch
    from safetensors import SafetensorError

    from fedcl.inference.saved import read_model
    from fedcl.learners.unsupervised.prior import sample_prior
    from fedcl.models.made import MaskedAutoencoder

    try:
        state = read_model(folder, file)
        if kind == "vae":
            return (sample_prior(state, EACH) > 0).float().tolist()
        variants, hidden, inputs = state["encoder.mask"].shape
        with torch.device("meta"):  # initial weights would draw from the caller's random numbers
            model = MaskedAutoencoder((inputs,), hidden, "direct.weight" in state, variants)
        model.load_state_dict(state, assign=True)
    except (OSError, SafetensorError, KeyError, RuntimeError, ValueError) as error:
        raise InputError(f"{file} is damaged: {error}") from None
    return model.sample(EACH).tolist()


def _outline(bits: list[float]) -> str:
    """An SVG path of the pixels that are on, in the square from -1 to 1."""
    side = math.isqrt(len(bits) - 1) + 1
    edge = [f"{2 * place / side - 1:.3g}" for place in range(side + 1)]
    path = ["M0 0"]
    for row in range(side):
        left = 0
        top = edge[row]
        bottom = edge[row + 1]
        for on, pixels in groupby(bits[row * side : (row + 1) * side]):
            right = left + len(list(pixels))
            if on:
                path.append(f"M{edge[left]} {top}H{edge[right]}V{bottom}H{edge[left]}Z")
            left = right
    return "".join(path)

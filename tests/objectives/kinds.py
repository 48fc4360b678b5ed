"""Small data of each kind of target, with two sites and two months, and a scenario for each."""

import numpy as np
import pandas as pd
import torch

from fedcl.extend import Objective

ROWS = 240
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"abcdefghijkl"]
LORA = {"rank": 2}
TABLES = ["labels", "survival", "own"]
ARRAYS = ["masks", "tensor"]
TEXTS = ["text", "tokens"]
KINDS = [*TABLES, *ARRAYS, *TEXTS]


class Median(Objective):
    score = "absolute_error"

    def losses(self, outputs, x, y):
        return (outputs - y).abs().flatten(1).mean(1)


def places(rows=ROWS):
    return {
        "site": np.resize(["north", "south"], rows),
        "month": np.repeat(["2026-01", "2026-02"], rows // 2),
    }


def table(rows=ROWS):
    draw = np.random.default_rng(0)
    u, v = draw.normal(size=(2, rows))
    lives, watched = 100 * draw.exponential([np.exp(-2 * u), np.full(rows, 2)])
    return pd.DataFrame(
        places(rows)
        | {"u": u, "v": v, "fever": (u > 0) * 1, "cough": (u + v > 0.5) * 1, "size": 50 + 9 * v}
        | {"died": (lives < watched) * 1, "days": np.minimum(lives, watched)}
    )


def pictures(rows=ROWS):
    """A square on noise. The second month's are darker than the noise, and have another class."""
    draw = np.random.default_rng(0)
    mask = np.zeros((rows, 8, 8), np.uint8)
    for row, (top, left) in enumerate(draw.integers(0, 5, (rows, 2))):
        mask[row, top : top + 4, left : left + 4] = 1 + (row >= rows // 2)
    x = np.array([100, 220, 0], np.uint8)[mask] + draw.integers(0, 30, mask.shape, np.uint8)
    return {"x": x, "mask": mask}


def texts(rows=ROWS):
    """Stretches of the alphabet. The topic says where one starts."""
    draw = np.random.default_rng(0)
    starts = draw.choice([5, 6, 10, 11], rows)
    lines = [" ".join(WORDS[start : start + draw.integers(2, 7)]) for start in starts]
    topics = np.where(starts < 10, "early", "late")
    return pd.DataFrame(places(rows) | {"line": lines, "topic": topics})


def save_text_models(folder):
    """A GPT-2 and a BERT with random weights, in the folders `gpt` and `bert`."""
    import transformers

    (folder / "vocab.txt").write_text("\n".join(WORDS))
    tokeniser = transformers.BertTokenizerFast.from_pretrained(folder)
    sizes = {"vocab_size": len(WORDS), "hidden_size": 16, "max_position_embeddings": 12}
    sizes |= {"num_hidden_layers": 1, "num_attention_heads": 2, "initializer_range": 0.3}
    torch.manual_seed(0)
    gpt = transformers.GPT2LMHeadModel(
        transformers.GPT2Config(**sizes, bos_token_id=2, eos_token_id=3)
    )
    bert = transformers.BertModel(transformers.BertConfig(**sizes, intermediate_size=16))
    for name, model in {"gpt": gpt, "bert": bert}.items():
        model.save_pretrained(folder / name)
        tokeniser.save_pretrained(folder / name)


def save(kind, path, keep=slice(None)):
    """Writes the rows `keep` of this kind's data, and gives the file."""
    if kind in ARRAYS:
        arrays = pictures() | places()
        if kind == "tensor":
            arrays["mask"] = arrays["mask"][:, None] / 2
        np.savez(path.with_suffix(".npz"), **{name: a[keep] for name, a in arrays.items()})
        return path.with_suffix(".npz")
    (table() if kind in TABLES else texts())[keep].to_csv(path.with_suffix(".csv"), index=False)
    return path.with_suffix(".csv")


def scenario(kind, folder):
    """`folder` is the fixture `files`."""
    numbers = {"features": ["u", "v"]}
    text = {"text": "line", "features": [], "encoder": {"max_tokens": 10}}
    unet = {"kind": "unet", "channels": [4, 8]}
    data, model = {
        "labels": (numbers | {"label": ["fever", "cough"]}, {"kind": "mlp", "hidden": [8]}),
        "survival": (
            numbers | {"event": "died", "duration": "days"},
            {"kind": "mlp", "hidden": [8]},
        ),
        "own": (numbers | {"target": "size"}, {"kind": "mlp", "hidden": [8]}),
        "masks": ({"label": "mask"}, unet),
        "tensor": ({"target": "mask"}, unet),
        "text": (text | {"label": "topic"}, _adapted(folder / "bert")),
        "tokens": (text, _adapted(folder / "gpt")),
    }[kind]
    [path] = folder.glob(f"{kind}.*")
    values = {
        "data": {"kind": "files", "path": str(path), "client": "site", "task": "month", **data},
        "model": model,
        "training": {"optimizer": "adam", "lr": 0.03, "batch_size": 16, "steps": 4},
        "schedule": {"rounds_per_task": 2},
    }
    if kind in ("own", "tensor"):
        values["objective"] = f"{__name__}:Median"
    return values


def _adapted(weights):
    return {"kind": "transformers", "weights": str(weights), "lora": LORA}

"""Survival, several labels, masks and a language model, each on real data beside a reference.

    python -m benchmarks.targets survival|labels|masks|language|peft [--validate] [--set KEY=VALUE]

`FEDCL_DATA` must hold the folders tcga-brca, beijing-air and state-of-the-union. `--validate`
scores validation rows, so that settings can be chosen without a look at the test.
"""

import argparse
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from typer.testing import CliRunner

import fedcl
from fedcl.cli import app
from fedcl.data import SOURCES
from fedcl.inference.trained import TrainedRun
from fedcl.results.tables import read_rows

DATA = Path(os.environ.get("FEDCL_DATA", "."))
LIMITS = {"PM2.5": 75, "PM10": 150, "SO2": 50, "NO2": 80, "CO": 4000, "O3": 160}
WEATHER = ["TEMP", "PRES", "DEWP", "RAIN", "WSPM", "hour"]
GARMENTS = {0: "top", 1: "trouser", 3: "dress", 7: "sneaker", 8: "bag"}
LANGUAGE_MODEL = "distilbert/distilgpt2"
ERAS = {1865: "1790-1865", 1945: "1866-1945", 2021: "1946-2021"}
TOKENS = 64

Run = Callable[..., fedcl.Result]


def initial_scenario(folder: Path, *arguments: object) -> Path:
    """What `fedcl init` writes."""
    out = folder / "scenario.yaml"
    result = CliRunner().invoke(app, ["init", *map(str, arguments), "--out", str(out)])
    assert result.exit_code == 0, result.exception
    return out


def survival(folder: Path, run: Run) -> None:
    from lifelines import CoxPHFitter
    from lifelines.utils import concordance_index

    train, test = (DATA / "tcga-brca" / f"{name}.csv" for name in ("train", "test"))
    scenario = initial_scenario(folder, train, "--client=region", f"--set=data.test_path={test}")
    rows = pd.read_csv(test)
    for seed in range(5):
        result = run(scenario, seed=seed)
        risks = np.array(result.model().predict(test))[:, 0]
        exact = concordance_index(rows.days, -risks, rows.died)
        print(f"seed {seed}: pooled {result.metrics['pooled']:.4f}, by lifelines {exact:.4f}")
    cox = CoxPHFitter(penalizer=0.1).fit(pd.read_csv(train).drop(columns="region"), "days", "died")
    print(f"pooled Cox: {cox.score(rows, 'concordance_index'):.4f}")


def labels(folder: Path, run: Run) -> None:
    """Which pollutants are over their limits, from the weather. The last year is the test."""
    from sklearn.linear_model import LogisticRegression
    from sklearn.metrics import roc_auc_score
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    rows = pd.concat(map(pd.read_csv, sorted((DATA / "beijing-air").glob("*.csv*")))).dropna()
    rows[list(LIMITS)] = (rows[list(LIMITS)] > pd.Series(LIMITS)).astype(int)
    is_test = rows.year * 12 + rows.month >= 2016 * 12 + 3
    train, test = (rows.loc[side, ["station", *WEATHER, *LIMITS]] for side in (~is_test, is_test))
    train.to_parquet(folder / "train.parquet", index=False)
    test.to_parquet(folder / "test.parquet", index=False)
    flags = [f"--label={name}" for name in LIMITS]
    flags.append(f"--set=data.test_path={folder / 'test.parquet'}")
    scenario = initial_scenario(folder, folder / "train.parquet", *flags)
    for name, overrides in (("init's model", []), ("a linear model", ["model=linear"])):
        print(f"{name}: {run(scenario, overrides=overrides).metrics['pooled']:.4f}")
    pooled = []
    for name in LIMITS:
        model = make_pipeline(StandardScaler(), LogisticRegression())
        model.fit(train[WEATHER], train[name])
        pooled.append(roc_auc_score(test[name], model.decision_function(test[WEATHER])))
    print(f"pooled logistic regression: {statistics.mean(pooled):.4f}")


def masks(folder: Path, run: Run) -> None:
    """Each garment lies on noise. Its pixels have the class of its kind, which is also its task."""
    examples = SOURCES.build("fashion-mnist").read()
    rows = np.concatenate([np.flatnonzero(examples.labels == kind)[:1000] for kind in GARMENTS])
    images = np.asarray(examples.inputs)[rows, 0]
    tasks = np.repeat(np.arange(1, len(GARMENTS) + 1, dtype=np.uint8), 1000)
    inside = images > 20
    noise = np.random.default_rng(0).integers(0, 64, images.shape, np.uint8)
    x = np.where(inside, images, 0) // 4 * 3 + noise
    np.savez(folder / "garments.npz", x=x, mask=inside * tasks[:, None, None], kind=tasks)
    scenario = {
        "data": {"kind": "files", "path": folder / "garments.npz", "label": "mask", "task": "kind"},
        "clients": {"count": 4},
        "model": "unet",
        "training": {"optimizer": "adam", "optimizer_state": "run", "lr": 0.002},
        "schedule": {"rounds_per_task": 20},
    }
    scenario["training"] |= {"batch_size": 16, "steps": 10}
    for learner in ("finetune", {"kind": "replay", "size": 800}):
        metrics = run(scenario | {"learner": learner}).metrics
        figures = (f"{name} {metrics[name]:.3f}" for name in ("pooled", "final", "forgetting"))
        print(f"{learner}: {', '.join(figures)}")


def passages() -> pd.DataFrame:
    rows = pd.read_json(DATA / "state-of-the-union" / "passages.jsonl.gz", lines=True)
    return rows.assign(era=pd.cut(rows.year, [0, *ERAS], labels=list(ERAS.values())).astype(str))


def language_scenario(path: Path) -> dict[str, Any]:
    return {
        "data": {
            "kind": "files",
            "path": path,
            "text": "passage",
            "encoder": {"max_tokens": TOKENS},
        },
        "model": {"kind": "transformers", "weights": LANGUAGE_MODEL, "lora": {"rank": 8}},
        "training": {"optimizer": "adam", "lr": 0.002, "batch_size": 8, "steps": 5},
        "schedule": {"rounds_per_task": 4},
    }


def language(folder: Path, run: Run) -> None:
    rows = passages().groupby("era").sample(400, random_state=0)
    rows[["era", "passage"]].to_csv(folder / "passages.csv", index=False)
    overrides = ["data.task=era", "data.period=none", "data.test_fraction=0.1", "clients.count=2"]
    result = run(language_scenario(folder / "passages.csv"), overrides=overrides)
    scores = pd.DataFrame(read_rows(result.path, "evaluations", "round", "task", "score"))
    print(scores.pivot_table(2, 0, 1).rename_axis(index="round", columns="perplexity").round(1))
    sizes = {size for [size] in read_rows(result.path, "messages", "bytes")}
    print(f"messages have {min(sizes):,} to {max(sizes):,} bytes, for 2 clients")


def peft(folder: Path, run: Run) -> None:
    """One client and a plain loop take the same steps on eight passages, from the same adapters."""
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM, AutoTokenizer

    texts = passages().passage.sample(9, random_state=0).str.split().str[:48].str.join(" ")
    texts[:8].to_csv(folder / "train.csv", index=False)
    texts[8:].to_csv(folder / "test.csv", index=False)
    scenario = language_scenario(folder / "train.csv")
    overrides = [f"data.test_path={folder / 'test.csv'}", "clients.count=1", "evaluation.every=end"]
    overrides += ["training.optimizer_state=run", "schedule.rounds_per_task=8"]
    result = run(scenario, overrides=overrides)
    ours, our_seconds = zip(*read_rows(result.path, "rounds", "train_loss", "wall_s"), strict=True)

    base = AutoModelForCausalLM.from_pretrained(LANGUAGE_MODEL)
    model = get_peft_model(base, LoraConfig(r=8, fan_in_fan_out=True)).eval()
    layout = TrainedRun(result.path).layout
    adapters = {name.removeprefix("network."): layout.initial()[name] for name in layout.trainable}
    assert not base.load_state_dict(adapters, strict=False).unexpected_keys
    tokeniser = AutoTokenizer.from_pretrained(LANGUAGE_MODEL, pad_token="<|endoftext|>")
    batch = tokeniser(
        list(texts[:8]), padding=True, truncation=True, max_length=TOKENS, return_tensors="pt"
    )
    batch["labels"] = batch.input_ids.masked_fill(batch.attention_mask == 0, -100)
    optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], 0.002)
    theirs = []
    their_seconds = []
    for _ in ours:
        started = time.perf_counter()
        losses = []
        for _ in range(5):
            optimizer.zero_grad()
            loss = model(**batch).loss
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        theirs.append(statistics.mean(losses))
        their_seconds.append(time.perf_counter() - started)
    print(f"the loss falls from {ours[0]:.4f} to {ours[-1]:.4f}")
    print(f"it differs from the plain loop's by {np.abs(np.subtract(ours, theirs)).max():.1e}")
    ratio = statistics.median(their_seconds) / statistics.median(our_seconds)
    print(f"a round is {ratio:.2f} times as fast as the plain loop's")


CASES = {case.__name__: case for case in (survival, labels, masks, language, peft)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=CASES)
    parser.add_argument("--validate", action="store_true")
    parser.add_argument("--set", action="append", default=[])
    given = parser.parse_args()
    if given.validate:
        given.set += ["data.validation_fraction=0.2", "evaluation.split=validation"]
    with tempfile.TemporaryDirectory() as folder:

        def run(scenario: Any, overrides: Any = (), **options: Any) -> fedcl.Result:
            out = tempfile.mkdtemp(dir=folder)
            return fedcl.run(scenario, out, overrides=[*overrides, *given.set], **options)

        CASES[given.case](Path(folder), run)


if __name__ == "__main__":
    main()

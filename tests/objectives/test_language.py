"""Text models by name, against `transformers` and `peft` themselves."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import fedcl
from fedcl.inference.trained import TrainedRun
from tests.objectives import kinds

LINES = kinds.texts(12)[["line", "topic"]]


@pytest.fixture
def run(files, tmp_path):
    LINES.to_csv(tmp_path / "lines.csv", index=False)

    def on_one_client(kind, **overrides):
        values = kinds.scenario(kind, files) | {"clients": {"count": 1}}
        path = str(tmp_path / "lines.csv")
        values["data"] |= {"path": path, "test_path": path, "client": None, "task": None}
        values["training"] |= {"optimizer_state": "run", "steps": 1}
        values["schedule"] = {"rounds_per_task": 5}
        return fedcl.run(values, tmp_path / "run", overrides=overrides)

    return on_one_client


def plain_loop(result, folder, task):
    """The losses of `peft` from the run's first adapters: in each of five steps, and after."""
    import peft
    import transformers

    if task == "CAUSAL_LM":
        base = transformers.AutoModelForCausalLM.from_pretrained(folder)
    else:
        base = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    model = peft.get_peft_model(base, peft.LoraConfig(r=2, lora_alpha=2)).eval()
    layout = TrainedRun(result.path).layout
    first = {name.removeprefix("network."): layout.initial()[name] for name in layout.trainable}
    assert not base.load_state_dict(first, strict=False).unexpected_keys
    tokeniser = transformers.AutoTokenizer.from_pretrained(folder)
    batch = tokeniser(list(LINES.line), padding=True, return_token_type_ids=False)
    batch = batch.convert_to_tensors("pt")
    labels = batch.input_ids.masked_fill(batch.attention_mask == 0, -100)
    if task != "CAUSAL_LM":
        base.classifier.requires_grad_()
        labels = torch.tensor((LINES.topic == "late").to_numpy(int))
    optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], 0.03)
    losses = []
    for _ in range(6):
        optimizer.zero_grad()
        loss = model(**batch, labels=labels).loss
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def train_losses(result):
    return result.table("rounds").train_loss.tolist()


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
def test_the_next_token_has_the_losses_and_the_perplexity_of_a_plain_loop(run, files):
    result = run("tokens")
    *during, after = plain_loop(result, files / "gpt", "CAUSAL_LM")
    assert train_losses(result) == pytest.approx(during, abs=1e-5)
    assert result.metrics["pooled"] == pytest.approx(np.exp(after), rel=1e-5)


def test_a_classifier_has_the_losses_of_a_plain_loop(run, files):
    result = run("text")
    *during, _ = plain_loop(result, files / "bert", "SEQ_CLS")
    assert train_losses(result) == pytest.approx(during, abs=1e-5)


def test_messages_and_files_hold_the_adapters_alone(run):
    result = run("tokens")
    adapters = 4 * 2 * (16 + 3 * 16)  # Four bytes, rank 2, and attention's inputs and outputs.
    assert result.table("messages").bytes.between(adapters, adapters + 200).all()  # with names
    assert sum(t.nbytes for t in load_file(result.path / "model.safetensors").values()) == adapters


@pytest.mark.parametrize("kind", kinds.TEXTS)
def test_without_adapters_all_weights_learn(run, kind):
    result = run(kind, **{"model.lora": None, "training.lr": 0.01})
    assert train_losses(result)[-1] < 0.8 * train_losses(result)[0]
    assert len(result.model().predict(LINES)) == len(LINES)


def test_a_model_that_only_looks_back_classifies_by_a_texts_last_token(run, files):
    model = run("text", **{"model.weights": str(files / "gpt")}).model()
    alone = torch.cat([model.probabilities(LINES[row : row + 1]) for row in range(len(LINES))])
    torch.testing.assert_close(model.probabilities(LINES), alone)


def test_a_model_that_looks_ahead_cannot_predict_the_next_token(run, files):
    with pytest.raises(fedcl.InputError, match=r"reads a whole text at once|no tensor"):
        run("tokens", **{"model.weights": str(files / "bert")})

"""A column of free text, through a tiny encoder that the tests make."""

import numpy as np
import pandas as pd
import pytest
import torch

import fedcl
from fedcl.data import encoder

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "pay", "bill", "rain", "sun", "now"]
TEXTS = ["pay bill now", "rain", "sun now", "pay now now bill"]


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    from transformers import BertConfig, BertModel, BertTokenizerFast

    folder = tmp_path_factory.mktemp("encoder")
    (folder / "vocab.txt").write_text("\n".join(WORDS))
    tokenizer = BertTokenizerFast.from_pretrained(folder)
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    model = BertModel(BertConfig(vocab_size=len(WORDS), num_attention_heads=2, **sizes)).eval()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder, tokenizer, model


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FEDCL_DATA", str(tmp_path / "data"))


def test_features_are_each_texts_own_and_are_computed_once(tiny, monkeypatch):
    folder, tokenizer, model = tiny
    monkeypatch.setattr(encoder, "_BLOCK", 2)
    alone = [model(**tokenizer(t, return_tensors="pt")).last_hidden_state[0].mean(0) for t in TEXTS]
    expected = np.stack([(mean / mean.norm()).detach().numpy() for mean in alone])
    own = encoder.Encoder(weights=str(folder))
    assert own.encode(TEXTS) == pytest.approx(expected, abs=1e-6)
    monkeypatch.setattr(encoder, "_load", None)
    assert own.encode(TEXTS[2:]) == pytest.approx(expected[2:], abs=1e-6)


REQUESTS = """
from datasets import ClassLabel, Dataset, DatasetDict

def rows(count):
    table = {"request": [TEXTS[n % 4] for n in range(count)], "label": [0, 1, 1, 0] * (count // 4),
             "user": [f"u{n // 4 % 2}" for n in range(count)],
             "week": [n // 8 % 2 for n in range(count)]}
    return Dataset.from_dict(table).cast_column("label", ClassLabel(names=["money", "weather"]))

data = DatasetDict(train=rows(64), test=rows(16))
"""


def test_a_hugging_face_data_set_of_text_is_learned_and_predicted(tiny, tmp_path):
    (tmp_path / "requests_table.py").write_text(f"TEXTS = {TEXTS}\n{REQUESTS}")
    data = {"kind": "requests_table:data", "text": "request", "encoder": str(tiny[0])}
    scenario = {"data": data | {"client": "user", "task": "week"}, "model": "linear"}
    result = fedcl.run(scenario | {"base": str(tmp_path)}, tmp_path / "run", device="cpu")
    assert (result.metrics["final"], list(result.summary["tasks"])) == (1, ["0", "1"])
    assert result.model().predict(pd.DataFrame({"request": TEXTS[:2]})) == ["money", "weather"]


def test_a_folder_that_holds_no_encoder_is_named(read, tmp_path):
    with pytest.raises(fedcl.InputError, match=r"data\.encoder: cannot load"):
        read("t,y\nrain,0\nsun,1\n", columns={"text": "t", "encoder": str(tmp_path)})

"""Text and the models of transformers, through tiny encoders that the tests make."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file

import fedcl
from fedcl.data import build_streams
from fedcl.data.encoder import Encoder, cache, options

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
    monkeypatch.setattr(cache, "_ROWS_IN_A_FILE", 2)
    alone = [model(**tokenizer(t, return_tensors="pt")).last_hidden_state[0].mean(0) for t in TEXTS]
    expected = torch.stack(alone).detach().numpy()
    own = Encoder(weights=str(folder))
    assert own.encode_texts(TEXTS) == pytest.approx(expected, abs=1e-6)
    monkeypatch.setattr(options, "text_model", None)
    assert own.encode_texts(TEXTS[::-1]) == pytest.approx(expected[::-1], abs=1e-6)


def save_sentence_encoder(tiny, folder, pooling, dense=False, unit=False, longest=16, **options):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import (
        Dense,
        Normalize,
        Pooling,
        Transformer,
    )

    modules = [Transformer(str(tiny[0]), max_seq_length=longest), Pooling(8, pooling)]
    if dense:
        modules.append(Dense(8, 3))
    if unit:
        modules.append(Normalize())
    reference = SentenceTransformer(modules=modules, device="cpu", **options)
    reference.save(str(folder), create_model_card=False)
    return reference


def test_the_same_weights_follow_each_of_their_recipes(tiny, tmp_path):
    recipes = [{"pooling": mode} for mode in ("mean", "cls", "max", "lasttoken")]
    recipes += [
        {"pooling": "mean", "dense": True},
        {"pooling": "mean", "longest": 4},
        {"pooling": "mean", "prompts": {"query": "sun "}, "default_prompt_name": "query"},
    ]
    digests = set()
    for place, recipe in enumerate(recipes):
        reference = save_sentence_encoder(tiny, tmp_path / str(place), **recipe)
        encoder = Encoder(weights=str(tmp_path / str(place)))
        assert encoder.encode_texts(TEXTS) == pytest.approx(reference.encode(TEXTS), abs=1e-6)
        digests.add(encoder.digest())
    assert len(digests) == len(recipes)
    copy = shutil.copytree(tmp_path / "4", tmp_path / "elsewhere")
    assert Encoder(weights=str(copy)).digest() in digests


def test_cut_texts_are_counted_even_when_they_come_from_the_cache(tiny, caplog):
    encoder = Encoder(weights=str(tiny[0]), max_tokens=5)  # three words and two marks
    for _ in range(2):
        caplog.clear()
        encoder.encode_texts(TEXTS)
        assert "1 of 4 texts are too long" in caplog.text
    caplog.clear()
    encoder.encode_texts(TEXTS[:3])
    assert "too long" not in caplog.text


@pytest.mark.parametrize("kind", ["MPNet", "T5", "GPT2"])
def test_a_long_text_is_cut_to_what_any_architecture_takes(tiny, tmp_path, kind):
    import transformers as hf

    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    sizes |= {} if kind == "T5" else {"max_position_embeddings": 12}
    config = getattr(hf, f"{kind}Config")(vocab_size=len(WORDS), **sizes)
    getattr(hf, f"{kind}Model")(config).save_pretrained(tmp_path / kind)
    tiny[1].save_pretrained(tmp_path / kind)
    encoder = Encoder(weights=str(tmp_path / kind), max_tokens=30)
    long, longer, short = encoder.encode_texts(["pay " * 40, "pay " * 50, "pay"])
    assert long == pytest.approx(longer, abs=1e-6)
    assert long != pytest.approx(short, abs=1e-3)


def test_a_run_of_the_first_recipe_keeps_its_features(tiny, tmp_path):
    _, tokenizer, model = tiny
    save_sentence_encoder(tiny, tmp_path / "encoder", "max", dense=True)
    encoder = {"weights": str(tmp_path / "encoder")}
    former = encoder | {"recipe": 1, "max_tokens": 256}
    mean = model(**tokenizer(TEXTS[0], return_tensors="pt")).last_hidden_state[0].mean(0).detach()
    assert Encoder(**former).encode_texts(TEXTS)[0] == pytest.approx(mean / mean.norm(), abs=1e-6)

    pd.DataFrame({"t": TEXTS * 8, "y": list("abba") * 8}).to_csv(tmp_path / "t.csv", index=False)
    data = {"kind": "files", "path": str(tmp_path / "t.csv"), "text": "t"}
    scenario = {"model": "linear", "clients": {"count": 2}, "training": {"lr": 1.0}}
    run = fedcl.run(scenario | {"data": data | {"encoder": former}}, tmp_path / "run")
    stored = run.path / "scenario.yaml"
    stored.write_text(stored.read_text().replace("    recipe: 1\n", "").replace("format: 2\n", ""))
    assert run.model().predict(pd.DataFrame({"t": TEXTS})) == list("abba")
    longer = {"data": data | {"encoder": encoder}, "schedule": {"rounds_per_task": 12}}
    extended = fedcl.resume(run.path, extend=scenario | longer)
    assert extended.model().predict(pd.DataFrame({"t": TEXTS})) == list("abba")


def test_a_hub_that_does_not_answer_is_not_taken_for_a_missing_file(monkeypatch):
    def fail(*given, **options):
        raise OSError("timed out")

    monkeypatch.setattr("huggingface_hub.hf_hub_download", fail)
    with pytest.raises(fedcl.InputError, match=r"cannot get modules\.json"):
        Encoder(weights="some/encoder").checkpoint.find("modules.json")


def test_a_checkpoint_that_lacks_a_tensor_is_refused(tiny, tmp_path):
    file = shutil.copytree(tiny[0], tmp_path / "partial") / "model.safetensors"
    lacking = ("pooler.dense.bias", "embeddings.LayerNorm.bias")
    save_file({n: t for n, t in tiny[2].state_dict().items() if n not in lacking}, file)
    with pytest.raises(fedcl.InputError, match=r"no tensor 'embeddings\.LayerNorm\.bias'"):
        Encoder(weights=str(file.parent)).encode_texts(TEXTS)


@pytest.mark.parametrize("kind", ["ViT", "Dinov2", "ResNet"])
def test_images_get_the_features_that_transformers_own_pipeline_gives(tmp_path, kind):
    import transformers as hf

    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    sizes |= {"image_size": 16, "patch_size": 8, "initializer_range": 0.3}
    config, processor = {
        "ViT": (sizes, hf.ViTImageProcessorPil(size=16)),
        "Dinov2": (sizes, hf.BitImageProcessorPil(size=20, crop_size=16)),
        "ResNet": (
            {"embedding_size": 4, "hidden_sizes": [8], "depths": [1]},
            hf.ConvNextImageProcessorPil(size=16, crop_pct=0.8),
        ),
    }[kind]
    torch.manual_seed(0)
    model = getattr(hf, f"{kind}Model")(getattr(hf, f"{kind}Config")(**config)).eval()
    model.save_pretrained(tmp_path)
    processor.save_pretrained(tmp_path)
    pixels = np.random.default_rng(0).integers(60, 200, (2, 3, 10, 15), np.uint8)
    pictures = [Image.fromarray(own.transpose(1, 2, 0)) for own in pixels]
    outputs = model(**processor(pictures, return_tensors="pt"))
    expected = outputs.pooler_output.flatten(1) if kind == "ResNet" else outputs[0][:, 0]
    found = Encoder(weights=str(tmp_path)).encode_images(pixels, np.arange(2), 255)
    # Pillow rounds its pixels to whole numbers.
    assert found == pytest.approx(expected.detach().numpy(), abs=0.02 * expected.abs().max().item())

    photos = []
    for row, size in enumerate([(40, 61), (61, 40), (33, 33), (9, 14), (50, 23), (40, 61)]):
        noise = np.random.default_rng(row).integers(0, 256, (*size, 3), np.uint8)
        photos.append(Image.fromarray(noise))
        (folder := tmp_path / "photos" / "ab"[row // 3]).mkdir(parents=True, exist_ok=True)
        photos[-1].save(folder / f"{row}.png")
    outputs = model(**processor(photos, return_tensors="pt"))
    expected = outputs.pooler_output.flatten(1) if kind == "ResNet" else outputs[0][:, 0]
    data = {"kind": "files", "path": str(tmp_path / "photos"), "encoder": str(tmp_path)}
    scenario = fedcl.load_scenario({"data": data})
    streams = build_streams(scenario.data, scenario.tasks, scenario.clients.partition, 1, 0)
    found, _ = streams.fetch(np.arange(6), np.zeros(6, int))
    assert found.numpy() == pytest.approx(expected.detach().numpy(), abs=1e-5)


def test_clinc150_has_a_task_for_each_domain_and_predicts_from_text(tiny, tmp_path):
    (folder := tmp_path / "data" / "clinc150").mkdir(parents=True)
    rows = [[text, intent] for text, intent in zip(TEXTS, "abcd", strict=True)]
    splits = {"train": rows * 4, "val": rows, "test": rows * 2, "oos_test": [["now", "oos"]]}
    (folder / "data_full.json").write_text(json.dumps(splits))
    (folder / "domains.json").write_text('{"money": ["d", "a"], "weather": ["b", "c"]}')
    save_sentence_encoder(tiny, tmp_path / "encoder", "mean", unit=True)
    scenario = {
        "data": {"kind": "clinc150", "encoder": str(tmp_path / "encoder")},
        "model": "linear",
    }
    scenario |= {"clients": {"count": 2}, "learner": "cumulative", "training": {"lr": 3.0}}
    result = fedcl.run(scenario | {"schedule": {"rounds_per_task": 20}}, tmp_path / "run")
    assert (result.metrics["final"], list(result.summary["tasks"])) == (1, ["money", "weather"])
    assert result.model().labels == tuple("dabc")
    assert result.model().predict(pd.DataFrame({"text": TEXTS})) == list("abcd")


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

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file, save_model
from torch import nn

from fedcl import InputError, load_scenario
from fedcl.models import MODELS
from fedcl.scenario import dump_scenario, fingerprint

TIED = """
from torch import nn

def net(input_shape, outputs, width):
    layers = [nn.Linear(width, width), nn.Linear(width, width), nn.Linear(width, outputs)]
    layers[1].weight = layers[0].weight
    return nn.Sequential(*layers)
"""


@pytest.fixture
def stored(tmp_path):
    tensors = MODELS.build({"kind": "mlp", "hidden": [5]}).build((4,), 3).state_dict()
    save_file(tensors, tmp_path / "w.safetensors")
    return tensors


def create(folder, outputs=3, **options):
    given = {"kind": "mlp", "hidden": [5], "weights": "w.safetensors"} | options
    return MODELS.build(given, {"base": folder}).create((4,), outputs).state_dict()


def test_every_tensor_is_loaded(tmp_path, stored):
    torch.testing.assert_close(create(tmp_path), stored, rtol=0, atol=0)


def test_a_head_of_another_size_is_the_one_that_the_seed_gives(tmp_path, stored):
    torch.manual_seed(0)
    fresh = create(tmp_path, 7, weights=None)
    torch.manual_seed(0)
    expected = fresh | {name: stored[name] for name in ("fc1.weight", "fc1.bias")}
    torch.testing.assert_close(create(tmp_path, 7), expected, rtol=0, atol=0)


def test_tensors_without_a_place_are_named(tmp_path, stored, caplog):
    save_file(stored | {"spare": torch.ones(1)}, tmp_path / "w.safetensors")
    create(tmp_path)
    assert "no place for 'spare'" in caplog.text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"hidden": [6]}, r"'fc1.weight' has the shape \(5, 4\) in .* and \(6, 4\) in the model"),
        ({"hidden": [5, 5]}, "nothing that fits 'fc2.weight', 'fc2.bias'"),
        ({"weights": "gone.safetensors"}, "cannot read .*gone.safetensors"),
        ({"weights": "cut.safetensors"}, "not a whole safetensors file"),
        ({"weights": "nan.safetensors"}, "'fc1.bias' in .* not finite"),
        ({"weights": "other.safetensors", "hidden": []}, "nothing that fits .* It has 'x'"),
    ],
)
def test_weights_that_do_not_fit_are_refused(tmp_path, stored, options, message):
    (tmp_path / "cut.safetensors").write_bytes((tmp_path / "w.safetensors").read_bytes()[:-4])
    save_file(stored | {"fc1.bias": torch.full((5,), torch.nan)}, tmp_path / "nan.safetensors")
    save_file({"x": torch.ones(1)}, tmp_path / "other.safetensors")
    with pytest.raises(InputError, match=message) as caught:
        create(tmp_path, **options)
    assert caught.value.key == "model.weights"


@pytest.mark.parametrize(("name", "message"), [("runs/w.pt", "a pickle"), ("w", "is neither")])
def test_other_files_are_never_opened(name, message):
    with pytest.raises(InputError, match=f"model.weights: .*{message}"):
        load_scenario({"data": "digits", "model": {"weights": name}})


def test_an_own_model_with_tied_weights_takes_both_options(tmp_path):
    (tmp_path / "own.py").write_text(TIED)
    given = {"kind": "own:net", "width": 4}
    trained = MODELS.build(given, {"base": tmp_path}).create((4,), 3)
    save_model(trained, str(tmp_path / "w.safetensors"))
    given |= {"weights": "w.safetensors", "freeze": "1.weight"}
    module = MODELS.build(given, {"base": tmp_path}).create((4,), 3)
    torch.testing.assert_close(module.state_dict(), trained.state_dict())
    assert [n for n, p in module.named_parameters() if not p.requires_grad] == ["0.weight"]


def test_the_fingerprint_follows_the_content_and_not_the_path(tmp_path, stored):
    def scenario(name):
        return load_scenario({"data": "digits", "model": {"weights": str(tmp_path / name)}})

    shutil.copy(tmp_path / "w.safetensors", tmp_path / "copy.safetensors")
    save_file(stored | {"fc1.bias": torch.zeros(5)}, tmp_path / "changed.safetensors")
    first, copy, changed = (scenario(f"{name}.safetensors") for name in ("w", "copy", "changed"))
    assert fingerprint(first) == fingerprint(copy) != fingerprint(changed)
    (tmp_path / "scenario.yaml").write_text(dump_scenario(first))
    assert load_scenario(tmp_path / "scenario.yaml") == first


@pytest.mark.slow
def test_published_weights_load_into_resnet18():
    from huggingface_hub import hf_hub_download

    name = "timm/resnet18.a1_in1k"
    published = load_file(hf_hub_download(name, "model.safetensors"))
    module = MODELS.build({"kind": "resnet18", "weights": name}).create((3, 32, 32), 10)
    assert isinstance(module.maxpool, nn.MaxPool2d)
    assert module.state_dict().keys() == published.keys()
    differ = [n for n, t in module.state_dict().items() if not torch.equal(t, published[n])]
    assert differ == ["fc.weight", "fc.bias"]

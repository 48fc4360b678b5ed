"""Images through a frozen encoder: a tiny ViT in timm's format, which the tests make."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file
from torch import nn

import fedcl
from fedcl.backbones.vit import VisionTransformer
from fedcl.data.encoder import Encoder, cache, device, options
from fedcl.executor import prepare
from fedcl.runner.simulation import describe
from fedcl.scenario import load_scenario
from fedcl.sites.client.site import open_site

PIXELS = np.random.default_rng(0).integers(60, 200, (6, 3, 8, 8), np.uint8)
ALL = np.arange(len(PIXELS))


def save_vit(folder, seed=0):
    torch.manual_seed(seed)
    tensors = VisionTransformer(8, 4, 16, 2, 1).state_dict()
    tensors = {name: 0.3 * torch.randn_like(tensor) for name, tensor in tensors.items()}
    own = {"input_size": [3, 8, 8], "crop_pct": 0.5, "interpolation": "bicubic"}
    own |= {"mean": [0.4, 0.5, 0.6], "std": [0.2, 0.3, 0.4]}
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps({"pretrained_cfg": own}))
    save_file(tensors | {"head.weight": torch.zeros(3, 16)}, folder / "model.safetensors")
    return tensors


@pytest.fixture
def vit(tmp_path, monkeypatch):
    monkeypatch.setenv("FEDCL_DATA", str(tmp_path / "data"))
    save_vit(tmp_path / "vit")
    return tmp_path / "vit"


@pytest.fixture
def passed(monkeypatch):
    """The size of each batch that goes through the model."""
    sizes, features = [], VisionTransformer.features
    monkeypatch.setattr(
        VisionTransformer, "features", lambda net, x: sizes.append(len(x)) or features(net, x)
    )
    return sizes


def by_torchs_own_layers(stored, x):
    x = torch.conv2d(x, stored["patch_embed.proj.weight"], stored["patch_embed.proj.bias"], 4)
    x = torch.cat([stored["cls_token"].expand(len(x), 1, 16), x.flatten(2).mT], 1)
    x = x + stored["pos_embed"]
    names = {"self_attn.in_proj_": "attn.qkv.", "self_attn.out_proj.": "attn.proj."}
    names |= {
        "linear1.": "mlp.fc1.",
        "linear2.": "mlp.fc2.",
        "norm1.": "norm1.",
        "norm2.": "norm2.",
    }
    for block in range(2):
        layer = nn.TransformerEncoderLayer(16, 1, 64, 0, "gelu", 1e-6, True, True)
        layer.load_state_dict(
            {
                theirs + part: stored[f"blocks.{block}.{ours}{part}"]
                for theirs, ours in names.items()
                for part in ("weight", "bias")
            }
        )
        x = layer(x)
    return torch.layer_norm(x[:, 0], [16], stored["norm.weight"], stored["norm.bias"], 1e-6)


def test_features_are_the_class_token_after_the_models_own_preprocessing(vit):
    stored = save_vit(vit)
    plain = Encoder(weights=str(vit), crop=False, normalize=False).encode_images(PIXELS, ALL, 255)
    expected = by_torchs_own_layers(stored, torch.from_numpy(PIXELS) / 255)
    assert plain == pytest.approx(expected.detach().numpy(), abs=1e-5)

    pictures = (Image.fromarray(own.transpose(1, 2, 0)) for own in PIXELS)
    centres = np.stack([p.resize((16, 16), Image.BICUBIC).crop((4, 4, 12, 12)) for p in pictures])
    x = torch.tensor((centres / 255 - [0.4, 0.5, 0.6]) / [0.2, 0.3, 0.4]).permute(0, 3, 1, 2)
    expected = by_torchs_own_layers(stored, x.float()).detach().numpy()
    own = Encoder(weights=str(vit)).encode_images(PIXELS, ALL, 255)
    assert own == pytest.approx(expected, abs=0.01)  # Pillow rounds its pixels.
    assert own != pytest.approx(plain, abs=0.01)


def test_a_stopped_pass_goes_on_and_other_orders_and_subsets_share_it(vit, passed, monkeypatch):
    encoder, write = Encoder(weights=str(vit)), cache._write
    expected = encoder.encode_images(PIXELS, ALL, 255, keep=False)
    assert not (vit.parent / "data").exists()

    def write_and_stop(*given):
        write(*given)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(cache, "_ROWS_IN_A_FILE", 4)
        patch.setattr(cache, "_write", write_and_stop)
        encoder.encode_images(PIXELS, ALL, 255)
    assert encoder.encode_images(PIXELS, ALL, 255) == pytest.approx(expected, abs=1e-6)
    turned = encoder.encode_images(PIXELS[::-1].copy(), np.array([0, 0, 3]), 255)
    assert turned == pytest.approx(expected[[5, 5, 2]], abs=1e-6)
    assert passed == [6, 4, 2]

    for file in (vit.parent / "data").rglob("*.safetensors"):
        assert file.parent.stat().st_mode & 0o077 == 0
        file.write_bytes(file.read_bytes()[:-9])
    assert encoder.encode_images(PIXELS, ALL, 255) == pytest.approx(expected, abs=1e-6)
    save_vit(vit, seed=1)
    assert encoder.encode_images(PIXELS, ALL, 255) != pytest.approx(expected, abs=0.01)


def test_a_site_encodes_its_own_rows_only(vit, passed, tmp_path):
    scenario = {"data": {"kind": "digits", "encoder": str(vit)}, "clients": {"count": 10}}
    site = open_site(load_scenario(scenario), "3", tmp_path / "site", torch.device("cpu"), print)
    [own] = site.executor.context.streams.describe()["clients"][3]["tasks"]
    assert 0 < sum(passed) - own["train"] - own["test"] < 10  # A few rows try out the model.


def test_a_run_on_pictures_predicts_from_pictures_until_its_encoder_changes(vit, tmp_path):
    for row in range(20):
        (folder := tmp_path / "pictures" / ("light" if row % 2 else "dark")).mkdir(
            parents=True, exist_ok=True
        )
        Image.new("L", (12, 9), 200 * (row % 2) + row).save(folder / f"{row}.png")
    data = {"kind": "files", "path": str(tmp_path / "pictures"), "encoder": str(vit)}
    scenario = {"data": data, "model": "linear", "clients": {"count": 2}, "training": {"lr": 1.0}}
    result = fedcl.run(scenario, tmp_path / "run")
    assert result.metrics["final"] == 1
    Image.new("RGB", (40, 40), "white").save(tmp_path / "new.jpg")
    assert result.model().predict(tmp_path / "new.jpg") == ["light"]
    assert result.model().predict(tmp_path / "pictures" / "dark") == ["dark"] * 10
    save_vit(vit, seed=1)
    with pytest.raises(fedcl.InputError, match="other weights than it had in the run"):
        result.model().predict(tmp_path / "new.jpg")
    with pytest.raises(fedcl.InputError, match=r"has changed since the checkpoint: data\.encoder"):
        fedcl.resume(result.path, extend=scenario | {"schedule": {"rounds_per_task": 20}})


def test_describe_encodes_only_the_rows_of_its_few_steps(vit, passed):
    scenario = {"data": {"kind": "digits", "encoder": str(vit)}, "clients": {"count": 1}}
    cost = describe(load_scenario(scenario))["estimate"]
    assert min(cost.values()) > 0
    assert 8 * 32 <= sum(passed) < 8 * 32 + 10


@pytest.mark.parametrize(
    ("images", "words"),
    [
        (np.zeros((2, 5)), r"needs images .* shape \(5,\)"),
        (np.zeros((2, 4, 8, 8)), "1 or 3 channels"),
        (np.full((2, 1, 8, 8), 200.0), "between 0 and 1"),
        (np.full((2, 1, 8, 8), np.nan), "between 0 and 1"),
    ],
)
def test_rows_that_are_no_pictures_are_refused(vit, images, words):
    with pytest.raises(fedcl.InputError, match=words):
        Encoder(weights=str(vit)).encode_images(images, np.arange(2), 1)


def test_choices_that_would_change_features_in_place_of_pixels_are_refused(vit, build):
    data = {"kind": "digits", "encoder": str(vit)}
    with pytest.raises(fedcl.InputError, match="scales its inputs by itself"):
        load_scenario({"data": data | {"standardize": True}})
    for kind in ("permuted", "rotated"):
        with pytest.raises(fedcl.InputError, match=r"changes pixels.*data\.encoder"):
            build(data, kind)


def test_bfloat16_gives_nearly_the_same_features(vit, monkeypatch):
    exact = Encoder(weights=str(vit)).encode_images(PIXELS, ALL, 255)
    monkeypatch.setattr(options, "_has_bfloat16", lambda _: True)
    lower = Encoder(weights=str(vit), precision="bfloat16").encode_images(PIXELS, ALL, 255)
    assert 1e-5 < np.abs(lower - exact).max() < 0.05


@pytest.mark.parametrize(
    "stated",
    [
        {"architecture": "resnetaa50"},
        {"architecture": "resnetblur50"},
        {"architecture": "vit_base_patch16_clip_quickgelu_224"},
        {"architecture": "vit_base_patch16_224", "global_pool": "avg"},
    ],
)
def test_an_architecture_that_fedcl_lacks_is_refused_by_name(vit, stated):
    config = json.loads((vit / "config.json").read_text())
    (vit / "config.json").write_text(json.dumps(config | stated))
    with pytest.raises(fedcl.InputError, match=stated["architecture"]):
        Encoder(weights=str(vit)).encode_images(PIXELS, ALL, 255)


def test_a_run_on_the_cpu_encodes_there_although_there_is_a_gpu(vit, monkeypatch):
    scenario = load_scenario({"data": {"kind": "digits", "encoder": str(vit)}})
    with monkeypatch.context() as patch:
        gpu_machine = SimpleNamespace(
            device=torch.device, cuda=SimpleNamespace(is_available=lambda: True)
        )
        patch.setattr(device, "torch", gpu_machine)
        assert device.encoding_device().type == "cuda"
        _, streams = prepare(scenario, torch.device("cpu"))
        assert streams.fetch(ALL, ALL * 0)[0].shape == (6, 16)

"""Models scale pixels as the configuration of their weights says."""

import json
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import fedcl
from fedcl.executor import prepare
from fedcl.migrations.scenarios import checkpoint_settings, formerly_hashed
from fedcl.models import MODELS
from fedcl.scenario import fingerprint, load_scenario
from fedcl.scenario.comparison import as_begun, changes
from fedcl.scenario.dump import fingerprints, hash_of, portable
from fedcl.sites.client.site import open_site
from fedcl.sites.same_scenario import check_same_scenario

MEAN, STD = [0.4, 0.5, 0.6], [0.2, 0.3, 0.4]
TINY_VIT = {"kind": "vit", "width": 8, "depth": 1}
PIXELS = np.random.default_rng(0).integers(0, 256, (20, 3, 8, 8), np.uint8)


def save_weights(folder, model, **config):
    torch.manual_seed(0)
    network = MODELS.build(model).create((3, 8, 8), 2)
    folder.mkdir()
    save_file(network.state_dict(), folder / "model.safetensors")
    config["pretrained_cfg"] = {"mean": MEAN, "std": STD}
    (folder / "config.json").write_text(json.dumps(config))
    return network.eval()


def scenario_of(tmp_path, **model):
    np.savez(tmp_path / "rows", x=PIXELS, y=np.arange(20) % 2)
    return {
        "data": {"kind": "files", "path": str(tmp_path / "rows.npz")},
        "model": {"weights": str(tmp_path / "weights")} | model,
        "clients": {"count": 1},
        "schedule": {"rounds_per_task": 1},
    }


@pytest.mark.parametrize("model", [{"kind": "resnet18"}, TINY_VIT | {"mean": 0, "std": 1}])
def test_the_network_sees_pixels_at_the_scale_of_its_weights(tmp_path, model):
    plain = save_weights(tmp_path / "weights", model)
    scenario = load_scenario(scenario_of(tmp_path, kind=model["kind"]))
    resolved, streams = prepare(scenario, torch.device("cpu"))
    standardised, _ = streams.fetch(np.arange(4), np.zeros(4, int))
    scaled = (PIXELS[:4].transpose(0, 2, 3, 1) / 255 - MEAN) / STD
    expected = plain(torch.tensor(scaled).permute(0, 3, 1, 2).float())
    found = resolved.layout.module.eval()(standardised)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


def test_a_run_keeps_its_scale_when_the_weights_are_gone(tmp_path):
    save_weights(tmp_path / "weights", TINY_VIT)
    run = fedcl.run(scenario_of(tmp_path, kind="vit"), tmp_path / "run")
    stated = fedcl.run(scenario_of(tmp_path, kind="vit", mean=MEAN, std=STD), tmp_path / "stated")
    shutil.rmtree(tmp_path / "weights")
    assert "- 0.6" in (run.path / "scenario.yaml").read_text()
    assert torch.equal(run.model()(torch.tensor(PIXELS)), stated.model()(torch.tensor(PIXELS)))


@pytest.mark.parametrize(("model", "scale"), [({"kind": "resnet18"}, None), (TINY_VIT, 0.5)])
def test_a_run_from_before_recipes_keeps_its_scale_and_fingerprint(tmp_path, model, scale):
    save_weights(tmp_path / "weights", model)
    former = load_scenario(scenario_of(tmp_path, kind=model["kind"], recipe=1))
    [written] = formerly_hashed(portable(former))
    assert "recipe" not in written["model"]
    stored = checkpoint_settings(written, {})
    today = load_scenario(scenario_of(tmp_path, kind=model["kind"]))
    begun = as_begun(today, stored)
    assert begun.model.settled().mean == scale
    assert hash_of(written) in set(fingerprints(begun)) - set(fingerprints(today))


def test_the_same_weights_with_another_configuration_are_another_scenario(tmp_path):
    save_weights(tmp_path / "weights", TINY_VIT)
    scenario = load_scenario(scenario_of(tmp_path, kind="vit"))
    stored = portable(scenario)
    (tmp_path / "weights" / "config.json").unlink()
    assert [change.key for change in changes(stored, scenario)] == ["model.mean", "model.std"]


def test_a_site_follows_the_recipe_that_it_began_with_and_must_have_the_servers(tmp_path):
    save_weights(tmp_path / "weights", TINY_VIT)
    today = load_scenario(scenario_of(tmp_path, kind="vit"))
    (state := tmp_path / "site").mkdir()
    owner = {"format": 1, "run": "a", "client": "0", "finished": "b", "agreement": None}
    for written, mean in [({"recipe": 2}, tuple(MEAN)), ({}, 0.5)]:
        (state / "site.json").write_text(json.dumps(owner | written))
        site = open_site(today, "0", state, torch.device("cpu"), print)
        assert site.resolved.layout.model.mean == mean
    reply = SimpleNamespace(
        fingerprint=fingerprint(site.scenario), scenario=portable(site.scenario)
    )
    with pytest.raises(ValueError, match=r"model\.recipe is 1"):
        check_same_scenario(reply, today, fingerprint(today))


def test_a_variant_with_the_same_tensors_is_refused_by_name(tmp_path):
    save_weights(tmp_path / "weights", {"kind": "resnet18"}, architecture="resnetblur18")
    with pytest.raises(fedcl.InputError, match="resnetblur18"):
        fedcl.run(scenario_of(tmp_path, kind="resnet18"), tmp_path / "run")


def with_own_base(input_shape, outputs):
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 4000), nn.ReLU(), nn.Linear(4000, outputs))


def test_lora_says_how_large_a_base_it_will_send_unless_that_is_frozen():
    def notes(**model):
        given = {"data": "digits", "tasks": {"kind": "split", "count": 2, "setting": "task"}}
        given |= {"model": {"kind": f"{__name__}:with_own_base"} | model, "learner": "lora"}
        return " ".join(prepare(load_scenario(given), torch.device("cpu"))[0].notes)

    assert "sends its 1.0 MB" in notes()  # 65 x 4,000 values of four bytes
    assert "sends its" not in notes(freeze=["1"])

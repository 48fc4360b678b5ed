import pytest

from fedcl import load_scenario
from fedcl.scenario import dump_scenario, fingerprint
from fedcl.scenario.shipped import shipped_presets, shipped_scenarios

NET = "def net(input_shape, outputs, width=1): ..."


def reload(scenario, write):
    return load_scenario(write(dump_scenario(scenario), "elsewhere/scenario.yaml"))


@pytest.mark.parametrize("name", shipped_scenarios())
def test_a_shipped_scenario_loads_back_equal(name, write):
    scenario = load_scenario(name)
    assert reload(scenario, write) == scenario


@pytest.mark.parametrize("method", shipped_presets())
def test_a_shipped_method_loads_back_equal(method, write):
    scenario = load_scenario({"data": "digits"}, method=method)
    assert reload(scenario, write) == scenario


def test_a_dump_has_the_defaults_and_does_not_need_its_preset(write, preset):
    settings = ["learner=finetune", "name='007'", "training.lr=1e-7", "network=4g"]
    scenario = load_scenario({"data": "digits"}, method="guard", overrides=settings)
    preset.unlink()
    assert "batch_size: 32" in dump_scenario(scenario)
    assert reload(scenario, write) == scenario


def test_only_own_code_ties_a_scenario_to_its_folder(write, tmp_path):
    write(NET, "code/own.py")
    path = write("data: digits\nbase: code\nmodel: {kind: 'own:net', width: 3}")
    scenario = load_scenario(path)
    assert scenario.base == tmp_path.resolve() / "code"
    assert reload(scenario, write) == scenario
    assert load_scenario(path, overrides=["model=mlp"]).base is None


def test_a_fingerprint_follows_what_decides_the_result(write):
    def of(folder, *settings):
        write(NET, f"{folder}/own.py")
        path = write("data: digits\nmodel: own:net", f"{folder}/{folder}.yaml")
        return fingerprint(load_scenario(path, overrides=settings))

    assert of("a") == of("b", "description=x", "checkpoint.every=3", "methods.x={seed: 1}")
    assert len({of("a"), of("a", "seed=1"), of("a", "model.width=2")}) == 3

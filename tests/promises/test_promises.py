"""What was released keeps working. Add to `surface.txt` and the fixtures, and change nothing."""

import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import fedcl
from fedcl.cli import main
from fedcl.testing.federation import Federation
from tests.promises import method_states
from tests.promises.surface import surface

HERE = Path(__file__).parent
FORMAT_1 = HERE / "format-1"


def test_no_public_name_is_lost_and_each_new_one_is_listed():
    promised, today = set((HERE / "surface.txt").read_text("utf-8").splitlines()), set(surface())
    assert not promised - today, "these were released, and must keep working"
    assert not today - promised, "python -m tests.promises.surface > tests/promises/surface.txt"


def assert_ends_as_it_did(result):
    kept = fedcl.load_run(FORMAT_1 / "finished")
    torch.testing.assert_close(result.weights(), kept.weights(), rtol=0, atol=1e-8)
    assert result.metrics["final"] == pytest.approx(kept.metrics["final"])
    assert result.messages["bytes"].tolist() == kept.messages["bytes"].tolist()


def test_a_scenario_of_format_1_gives_the_same_run(tmp_path):
    assert_ends_as_it_did(fedcl.run(FORMAT_1 / "scenario.yaml", tmp_path, device="cpu"))


def test_a_checkpoint_of_format_1_resumes(tmp_path):
    folder = shutil.copytree(FORMAT_1 / "interrupted", tmp_path / "run")
    assert fedcl.load_run(folder).summary["status"] == "interrupted"
    before = fedcl.load_run(folder).rounds["wall_s"].tolist()
    result = fedcl.resume(folder, device="cpu")
    assert len(before) == 6
    assert result.rounds["wall_s"].tolist()[:6] == before, "those rounds were played again"
    assert_ends_as_it_did(result)


def test_a_finished_run_of_format_1_opens_whole_and_can_be_extended(tmp_path):
    folder = shutil.copytree(FORMAT_1 / "finished", tmp_path / "run")
    result = fedcl.load_run(folder)
    assert all(len(result.table(name)) for name in result.tables)
    assert result.model(task=0)(torch.zeros(3, 1, 8, 8)).shape[0] == 3
    assert main(["report", str(folder)]) == 0
    longer = fedcl.load_scenario(result.scenario, overrides={"schedule.rounds_per_task": [4, 5]})
    assert fedcl.resume(folder, extend=longer, device="cpu").summary["rounds"] == 9


def test_every_method_has_a_saved_state():
    missing = method_states.CASES.keys() - method_states.names_in(method_states.FORMAT_2)
    assert not missing, "python -m tests.promises.method_states"


@pytest.mark.parametrize(
    ("archive", "name"),
    [
        pytest.param(archive, name, id=f"{archive.parent.name}-{name}", marks=marks)
        for archive, marks in [
            (method_states.FORMAT_1, ()),
            (method_states.LATER, ()),
            (method_states.FORMAT_2, pytest.mark.slow),
        ]
        for name in sorted(method_states.names_in(archive))
    ],
)
def test_a_methods_state_resumes(archive, name):
    scenario, state, ending = method_states.kept(archive, name)
    run = Federation(fedcl.load_scenario(scenario), saved=state)
    assert not run.coordinator.finished
    assert method_states.ending(run.play()) == pytest.approx(ending, rel=1e-6)


def test_a_run_on_an_own_table_of_format_1_resumes_with_the_defaults_that_it_began_with(tmp_path):
    """Its table has an id, dates and a -999, each of which a new run would treat otherwise."""
    folder = shutil.copytree(FORMAT_1 / "own-table", tmp_path / "own")
    result = fedcl.resume(folder / "interrupted", device="cpu")
    final = load_file(folder / "final.safetensors")
    torch.testing.assert_close(result.weights(), final, rtol=0, atol=1e-8)
    assert len(result.model().predict(folder / "table.csv")) == 60
    march = [f"{60 + n},{('north', 'south')[n % 2]},2024-03-0{1 + n},a,20,ok\n" for n in range(9)]
    with (folder / "table.csv").open("a") as file:
        file.writelines(march)
    assert fedcl.resume(result.path, extend=result.scenario, device="cpu").summary["rounds"] == 6
    with pytest.raises(fedcl.InputError, match="-999"):
        fedcl.run(result.scenario, tmp_path / "new")

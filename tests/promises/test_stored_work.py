"""Stored work goes on. Commits 1b508e7 and 6aaa6ce wrote `stored-*/` with their own code, and
`format_2.py` wrote `format-2/`.

Each folder was a project in `/srv/study`, with the user's scenarios at its top. The deployments
were stopped after round 3 of 4. `unbroken.safetensors` is the model of one that was not stopped.
"""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import fedcl
from fedcl.cli import main
from fedcl.models import MODELS
from fedcl.runtimes.grpc import join
from fedcl.sites.client.secure import UnmaskRecord
from fedcl.sites.transport import authority
from fedcl.sites.transport.credentials import Credentials
from fedcl.sites.transport.dial import UnreachableError
from tests.promises.format_2 import play_flower_app
from tests.server.interruptions import contents
from tests.sites.conftest import federation  # noqa: F401
from tests.sites.rig import finish

RELEASES = ("1b508e7", "6aaa6ce")
FOLDERS = {release: f"stored-{release}" for release in RELEASES} | {"format-2": "format-2"}
SITES = ("east", "north", "south")


@pytest.fixture(autouse=True)
def _a_later_release(monkeypatch):
    """Gives the model a key that no stored run knew, as a later release would."""

    class LaterMLP(MODELS.kinds["mlp"]):
        added_later: int = 3

    monkeypatch.setitem(MODELS.kinds, "mlp", LaterMLP)


@pytest.fixture
def study(tmp_path, monkeypatch):
    def copy(release):
        folder = shutil.copytree(Path(__file__).parent / FOLDERS[release], tmp_path / "study")
        monkeypatch.chdir(folder)
        return folder

    return copy


@pytest.fixture
def deploy(federation):  # noqa: F811
    """Starts the server and the sites of a stored deployment again, with the user's own file."""

    def run(folder, overrides=(), **options):
        scenario = fedcl.load_scenario(folder.with_suffix(".yaml"), overrides=overrides)
        authority.update(federation.certs, SITES)
        federation.out = folder / "server"
        sites = [federation.join(federation.site(scenario, name, folder / name)) for name in SITES]
        return finish(federation.serve(scenario, **options), *sites)

    return run


def assert_same_model(result, file, tolerance=1e-6):
    torch.testing.assert_close(result.weights(), load_file(file), rtol=0, atol=tolerance)


@pytest.mark.parametrize("release", RELEASES)
def test_a_stopped_deployment_ends_as_an_unbroken_one_and_can_be_extended(
    study,
    deploy,
    federation,  # noqa: F811
    release,
):
    folder = study(release) / "deployment"
    assert_same_model(deploy(folder), folder / "unbroken.safetensors")
    assert federation.log.began_at == 3
    longer = deploy(folder, {"schedule.rounds_per_task": [2, 3]}, extend=True)
    assert longer.summary["rounds"] == 5


@pytest.mark.parametrize("release", RELEASES)
@pytest.mark.parametrize("change", ["training.class_weights=balanced", "model.added_later=4"])
def test_a_later_key_with_another_value_than_its_default_is_a_change(
    study,
    federation,  # noqa: F811
    release,
    change,
):
    federation.out = study(release) / "deployment" / "server"
    server = federation.serve(fedcl.load_scenario("deployment.yaml", overrides=[change]))
    with pytest.raises(fedcl.InputError, match=f"another scenario: {change.partition('=')[0]} is"):
        server.result(60)


def test_a_stopped_deployment_with_secure_sums_ends_as_an_unbroken_one(study, deploy):
    folder = study("6aaa6ce") / "secure"
    assert_same_model(deploy(folder), folder / "unbroken.safetensors", tolerance=1e-4)


def test_a_stopped_private_deployment_keeps_its_ledgers_and_pays_for_one_more_round(study, deploy):
    folder = study("6aaa6ce") / "private"
    ledgers = [folder / party / "privacy.jsonl" for party in ("server", *SITES)]
    before = [ledger.read_text() for ledger in ledgers]
    result = deploy(folder)
    for ledger, had in zip(ledgers, before, strict=True):
        assert ledger.read_text().startswith(had)
        (added,) = ledger.read_text().removeprefix(had).splitlines()
        assert json.loads(added)["steps"] == 3
    assert result.rounds["clients"].tolist() == [3] * 4
    assert result.summary["privacy"]["steps"] == 2 * 3
    assert result.summary["privacy"]["epsilon"] == pytest.approx(3, abs=0.02)


def test_a_private_simulation_does_not_pay_twice_for_a_round_after_its_checkpoint(study):
    """It was killed in round 3, which is paid for. Its checkpoint is of round 2."""
    folder = study("6aaa6ce") / "private-simulation"
    result = fedcl.resume(folder, device="cpu")
    paid = [json.loads(line) for line in (folder / "privacy.jsonl").read_text().splitlines()]
    assert [entry["round"] for entry in paid] == [1, 2, 3, 4]
    as_then = {"privacy.accountant": "rdp", "privacy.score_share": 0}
    unbroken = fedcl.run("private-simulation.yaml", "unbroken", overrides=as_then, device="cpu")
    assert result.summary["privacy"] == unbroken.summary["privacy"]
    assert_same_model(result, "unbroken/model.safetensors")


def test_a_run_that_balanced_each_clients_labels_goes_on_so(study):
    """`longer.safetensors` is that release's model after four rounds."""
    folder = study("6aaa6ce") / "balanced"
    longer = fedcl.load_scenario("balanced.yaml", overrides=["schedule.rounds_per_task=4"])
    assert_same_model(fedcl.resume(folder, extend=longer), folder / "longer.safetensors")
    with pytest.raises(AssertionError):
        assert_same_model(fedcl.run(longer, "new"), folder / "longer.safetensors")


@pytest.mark.parametrize("release", RELEASES)
def test_a_finished_site_knows_that_it_has_finished(study, federation, release):  # noqa: F811
    state = study(release) / "finished-site"
    authority.update(federation.certs, SITES)
    credentials = Credentials.of_client(federation.certs, "east")

    def look_for_server(*overrides):
        notes = []
        scenario = fedcl.load_scenario("deployment.yaml", overrides=overrides)
        site = federation.site(scenario, "east", state)
        join(site, credentials, federation.address, notes.append, wait_s=0.01)
        return notes

    assert "This run is finished already." in look_for_server()
    with pytest.raises(UnreachableError):
        look_for_server("schedule.rounds_per_task=[2, 3]")


def runs_in(folder):
    """The files of each run folder."""
    return {file.parent: contents(file.parent) for file in folder.rglob("summary.json")}


def compare(command):
    assert main(["compare", *command.split(), "--jobs", "1", "--device", "cpu"]) == 0


def rows_of(folder):
    return json.loads((folder / "comparison.json").read_text())["rows"]


@pytest.mark.parametrize("release", RELEASES)
@pytest.mark.parametrize(
    "command",
    [
        "digits.yaml --method fedavg,ewc --out comparison",
        "table.yaml --method fedavg --out table-comparison",
    ],
)
def test_the_finished_runs_of_a_comparison_are_found(study, release, command):
    out = study(release) / command.split()[-1]
    runs = runs_in(out)
    scores = [row["score_mean"] for row in rows_of(out)]
    compare(command)
    assert runs_in(out) == runs
    assert [row["score_mean"] for row in rows_of(out)] == scores


@pytest.mark.parametrize("change", ["learner.strength=5", "model.added_later=4"])
def test_a_stored_run_does_not_answer_for_other_settings(study, change):
    out = study("1b508e7") / "comparison"
    runs = runs_in(out)
    compare(f"digits.yaml --method ewc --out comparison --set {change}")
    assert len(runs_in(out)) == len(runs) + 1


def test_a_stored_run_does_not_answer_for_other_rows(study):
    out = study("6aaa6ce") / "table-comparison"
    with Path("visits.csv").open("a") as file:
        file.write("east,2026,50,5,ill\n")
    compare("table.yaml --method fedavg --out table-comparison")
    assert len(runs_in(out)) == 2


def test_runs_that_split_a_table_the_former_way_are_not_ranked_beside_new_ones(study):
    out = study("1b508e7") / "table-comparison"
    (former,) = runs_in(out)
    compare("table.yaml --method fedavg,fedprox --out table-comparison")
    assert former.name not in [run["folder"] for row in rows_of(out) for run in row["runs"]]


@pytest.mark.parametrize("release", FOLDERS)
def test_the_finished_runs_of_a_tuning_are_found(study, release):
    out = study(release) / "tuning"
    runs = runs_in(out)
    command = "tune digits.yaml --method ewc --trials 2 --first-tasks 1 --out tuning --device cpu"
    assert main(command.split()) == 0
    assert len(runs) == 3
    assert runs_in(out) == runs


@pytest.mark.parametrize("name", ["ewc", "ewc-density"])
def test_ewc_goes_on_with_the_strength_that_it_began_with(study, name):
    """The user's file gives no strength. Today's default for the density model is 600 / 64."""
    study("1b508e7")

    def extend(tasks):
        longer = fedcl.load_scenario(f"{name}.yaml", overrides={"tasks.per_client": tasks})
        return fedcl.resume(name, extend=longer, device="cpu")

    assert_same_model(extend(3), f"{name}-extended.safetensors", tolerance=1e-5)
    assert extend(4).scenario.learner.strength == 100


def test_a_site_still_knows_the_sums_that_it_helped_to_unmask(study, deploy, monkeypatch):
    """The server has lost its last checkpoint, so it plays the first round again."""
    folder = study("6aaa6ce") / "secure"
    shutil.rmtree(folder / "server" / "checkpoint" / "000001")
    record = folder / "east" / "unmasked.jsonl"
    before = record.read_text()
    first_topic = json.loads(before.splitlines()[1])["update"][0]
    looked_up = set()
    approve = UnmaskRecord.approve

    def spy(self, release, topics):
        looked_up.update(topic.hex() for topic in topics)
        approve(self, release, topics)

    monkeypatch.setattr(UnmaskRecord, "approve", spy)
    deploy(folder)
    assert first_topic in looked_up
    assert record.read_text().startswith(before)


def test_an_interrupted_run_of_format_2_ends_as_the_finished_one(study):
    study("format-2")
    finished = fedcl.load_run("finished")
    assert all(len(finished.table(name)) for name in finished.tables)
    assert finished.model(task=0)(torch.zeros(3, 1, 8, 8)).shape[0] == 3
    before = fedcl.load_run("interrupted").rounds["wall_s"].tolist()
    resumed = fedcl.resume("interrupted", device="cpu")
    assert resumed.rounds["wall_s"].tolist()[:5] == before[:5]
    assert_same_model(resumed, "finished/model.safetensors", tolerance=1e-8)
    longer = fedcl.load_scenario(finished.scenario, overrides={"schedule.rounds_per_task": [4, 5]})
    assert fedcl.resume("finished", extend=longer, device="cpu").summary["rounds"] == 9


def test_a_private_deployment_of_format_2_does_not_pay_twice_for_its_last_round(study, deploy):
    """It was killed in round 3, which is paid for. Its checkpoint is of round 2."""
    folder = study("format-2") / "private"
    deploy(folder)
    for party in ("server", *SITES):
        lines = (folder / party / "privacy.jsonl").read_text().splitlines()
        assert [json.loads(line)["round"] for line in lines] == [1, 2, 3, 4], party


def test_the_finished_runs_of_a_comparison_of_format_2_are_found(study):
    out = study("format-2") / "comparison"
    runs = runs_in(out)
    compare("digits.yaml --method fedavg,ewc --out comparison")
    assert len(runs) == 2
    assert runs_in(out) == runs


def test_a_flower_app_of_format_2_goes_on(study):
    folder = study("format-2") / "flower"
    weights = play_flower_app(folder).arrays.to_torch_state_dict()
    torch.testing.assert_close(dict(weights), load_file(folder / "unbroken.safetensors"))
    assert fedcl.load_run(folder / "out").summary["rounds"] == 4

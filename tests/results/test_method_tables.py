"""A method's own tables are written under any strategy, and a rollback restores them."""

import pytest

import fedcl
from fedcl.cli import main
from fedcl.extend import Learner


class Tabling(Learner):
    def end_round(self, client, inputs):
        trained = float(client.weights["head.bias"].norm())
        return client.remember(rounds=client.state.get("rounds", 0) + 1, trained=trained)

    def tables(self, client):
        rounds, norm = client.state["rounds"], client.weights["head.bias"].norm()
        return {
            "drift": [{"norm": norm, "rounds": rounds}, {"trained": client.state["trained"]}],
            "later": [{"rounds": rounds}] if rounds > 1 else [],
            "rounds": [{"mine": 1}],
        }


def test_tables_are_written_under_fedavg_and_rolled_back(tmp_path):
    scenario = {"data": "digits", "clients": {"count": 2}, "learner": Tabling(), "model": "mlp"}
    result = fedcl.run(scenario | {"schedule": {"rounds_per_task": 1}}, tmp_path)
    drift = result.table("drift")
    assert list(drift) == ["client", "norm", "rounds", "trained"]
    assert drift.norm.dropna().tolist() == pytest.approx(drift.trained.dropna().tolist())
    assert result.rounds["round"].tolist() == [1]
    assert result.table("method-rounds").mine.tolist() == [1, 1]
    assert not (tmp_path / "clients").exists()

    fedcl.resume(tmp_path, extend=scenario | {"schedule": {"rounds_per_task": 2}})
    assert result.table("later").rounds.tolist() == [2, 2]
    (tmp_path / "notes.csv").write_text("a user's own file\n")
    assert main(["rollback", str(tmp_path)]) == 0
    assert result.table("drift").equals(drift)
    assert "later" not in result.tables
    assert (tmp_path / "notes.csv").is_file()

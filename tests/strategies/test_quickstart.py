import fedcl


def test_quickstart_learns_and_forgets_less_than_fedavg(tmp_path):
    ours = fedcl.run("quickstart", tmp_path / "ewc", device="cpu").metrics
    plain = fedcl.run("quickstart", tmp_path / "fedavg", method="fedavg", device="cpu").metrics
    assert ours["final"] >= 0.85
    assert ours["forgetting"] < plain["forgetting"] / 2


def test_a_rerun_writes_the_same_bytes(tmp_path):
    def model(name):
        run = fedcl.run("quickstart", tmp_path / name, overrides=["schedule.rounds_per_task=1"])
        return (run.path / "model.safetensors").read_bytes()

    assert model("first") == model("second")

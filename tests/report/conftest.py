import pytest

import fedcl
from fedcl.cli import main


@pytest.fixture(scope="session")
def made_run(tmp_path_factory):
    """A real run that has attention and samples."""
    out = tmp_path_factory.mktemp("report") / "made"
    settings = ["schedule.rounds_per_task=1", "model.hidden=8", "training.batch_size=64"]
    assert main(["run", "confedmade-digits", "--out", str(out), *_set(settings)]) == 0
    return fedcl.load_run(out)


@pytest.fixture(scope="session")
def comparison(tmp_path_factory):
    out = tmp_path_factory.mktemp("report") / "codecs"
    settings = [
        "schedule.rounds_per_task=1",
        "model.hidden=[8]",
        "training.batch_size=256",
        "tasks.count=2",
        "clients.count=2",
        "learner=finetune",
        "network=4g",
    ]
    options = ["--vary", "compression.up=none,int8", "--seeds", "2", "--jobs", "1"]
    assert main(["compare", "quickstart", "--out", str(out), *options, *_set(settings)]) == 0
    return out


def _set(settings):
    return [word for setting in settings for word in ("--set", setting)]

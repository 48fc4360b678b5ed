import numpy as np
import pytest

from fedcl.core.errors import InputError


def _held(streams, task, splits=("train", "validation")):
    return np.concatenate([streams.rows(c, task, split) for c in range(4) for split in splits])


def test_the_server_gets_its_share_of_each_task_and_no_client_does(build, numbered):
    source = numbered(server_fraction=0.1, validation_fraction=0.2)
    streams = build(source, {"kind": "split", "count": 2}, "dirichlet", 4)
    for task in range(2):
        server = streams.server_rows(task)
        assert sorted([*server, *_held(streams, task)]) == list(range(500 * task, 500 * task + 500))
        targets = streams.fetch(server, np.full(len(server), task))[1]
        assert np.bincount(targets)[5 * task :].tolist() == [10] * 5


def test_the_test_rows_do_not_depend_on_it(build):
    plain, held = (build({"kind": "digits", "server_fraction": f}, clients=4) for f in (0, 0.5))
    assert len(plain.server_rows(0)) == 0
    assert set(_held(plain, 0, ["test"])) == set(_held(held, 0, ["test"]))


def test_own_files_have_it_too(build, tmp_path):
    (tmp_path / "t.csv").write_text("a,y\n" + "".join(f"{at},{at % 2}\n" for at in range(100)))
    data = {"kind": "files", "path": str(tmp_path / "t.csv"), "server_fraction": 0.25}
    streams = build(data, clients=4)
    assert (len(streams.server_rows(0)), len(_held(streams, 0))) == (20, 60)
    assert not set(streams.server_rows(0)) & set(_held(streams, 0, ["train", "test"]))
    with pytest.raises(InputError, match=r"data\.server_fraction"):
        build(data | {"server_fraction": 0.001})

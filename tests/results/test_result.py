import subprocess
import sys

import pytest

from fedcl import InputError, load_run
from fedcl.results import RunFolder

NAMES = ["007", "NA", "", "=1+1", "'=1+1", "-5", "@a,\nb"]


@pytest.fixture
def folder(tmp_path):
    with RunFolder(tmp_path / "run").claim() as claimed:
        claimed.write_json("summary.json", {"format": 2, "metrics": {"final": 0.5}})
        yield claimed


def test_names_come_back_as_they_were_given_and_gaps_as_missing(folder):
    folder.append("messages", [(1, n, "up", "weights", 8, 0.1, None, None, "late") for n in NAMES])
    messages = load_run(folder.path).messages
    assert list(messages["client"]) == NAMES
    assert [str(messages[c].dtype) for c in ("bytes", "arrived_s", "staleness")] == [
        "int64",
        "float64",
        "Int64",
    ]
    assert messages[["arrived_s", "staleness"]].isna().all(axis=None)


def test_an_empty_table_has_its_columns(folder):
    assert load_run(folder.path).rounds["up_bytes"].sum() == 0


def test_a_table_of_a_method_keeps_names_as_text(folder):
    rows = [(name, "01", 3, 0.1 + 0.2, None) for name in NAMES]
    folder.write_table("attention.csv", ["note", "source_client", "position", "=a", "gap"], rows)
    result = load_run(folder.path)
    table = result.table("attention")
    assert result.tables == ["attention", "evaluations", "messages", "resources", "rounds"]
    assert list(table["note"]) == NAMES
    assert list(table.iloc[0, 1:4]) == ["01", 3, 0.1 + 0.2]
    assert table["=a"].dtype == table["gap"].dtype == "float64"
    with pytest.raises(InputError, match="Did you mean 'attention'"):
        result.table("atention")


def test_a_notebook_shows_names_as_text(folder):
    summary = {"format": 2, "name": "<script>", "metrics": {"final": 0.5, "forgetting": None}}
    folder.write_json("summary.json", summary | {"tasks": {"<img src=x>": 0.25}})
    page = load_run(folder.path)._repr_html_()
    assert "<strong>&lt;script&gt;</strong>" in page
    assert "<td>&lt;img src=x&gt;</td><td>0.2500</td>" in page
    assert "<td>forgetting</td><td>n/a</td>" in page


def test_reading_a_summary_waits_for_neither_pandas_nor_torch(folder):
    code = (
        "import sys, fedcl; from fedcl.metrics import forgetting; fedcl.load_run(sys.argv[1]);"
        "print(forgetting([[0.75], [0.25, 1]]), {'pandas', 'torch'} & set(sys.modules))"
    )
    said = subprocess.check_output([sys.executable, "-c", code, folder.path], text=True)
    assert said.strip() == "0.5 set()"

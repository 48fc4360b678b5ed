import io
from xml.etree import ElementTree

import pytest
from PIL import Image

from fedcl.cli import main
from fedcl.report import read_page
from fedcl.report.page import save_figures
from tests.report.folders import HOSTILE, Report, hostile, two_clients


def test_every_figure_is_exported_with_names_as_text(tmp_path, capsys):
    assert main(["report", str(hostile(tmp_path)), "--figures", "svg"]) == 0
    files = {file.stem: file for file in (tmp_path / "figures").iterdir()}
    assert files.keys() == Report(tmp_path / "report.html").specs.keys()
    assert str(files["compass"]) in capsys.readouterr().out
    for file in files.values():
        assert not [e for e in ElementTree.parse(file).iter() if e.tag.endswith(("img", "script"))]
    assert HOSTILE[1] in ElementTree.parse(files["matrix"]).getroot().itertext()


def test_pdf_and_png(tmp_path):
    figures = read_page(two_clients(tmp_path)).figures[:1]
    (pdf,), (png,) = (save_figures(figures, kind, tmp_path) for kind in ("pdf", "png"))
    assert pdf.read_bytes().startswith(b"%PDF")
    image = Image.open(io.BytesIO(png.read_bytes())).convert("RGB")
    assert (0x25, 0x63, 0xA8) in {colour for _, colour in image.getcolors(1 << 20)}


@pytest.mark.parametrize(
    ("file", "content", "cause"),
    [
        ("summary.json", '{"format": 1, "metrics": {}}', "a file is damaged"),
        ("scenario.yaml", "a: [", "scenario.yaml is damaged"),
        ("evaluations.csv", "round\n", "evaluations.csv is damaged"),
        ("comparison.json", "[1]", "comparison.json is damaged"),
    ],
)
def test_a_damaged_folder_is_refused_and_keeps_its_report(tmp_path, capsys, file, content, cause):
    (two_clients(tmp_path) / "report.html").write_text("the earlier one")
    (tmp_path / file).write_text(content)
    assert main(["report", str(tmp_path)]) == 2
    assert cause in capsys.readouterr().err
    assert (tmp_path / "report.html").read_text() == "the earlier one"


def test_a_missing_folder_is_refused(tmp_path, capsys):
    assert main(["report", str(tmp_path / "none")]) == 2
    assert "no such folder" in capsys.readouterr().err

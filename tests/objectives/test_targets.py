"""Labels, survival times and masks as users save them, well or badly."""

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

import fedcl
from fedcl.cli import main
from fedcl.data.transforms import RowKeys
from fedcl.testing.federation import Federation
from tests.objectives import kinds


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def start(kind, files, **data):
    values = kinds.scenario(kind, files)
    values["data"] = {key: v for key, v in (values["data"] | data).items() if v is not None}
    return Federation(fedcl.load_scenario(values))


def targets(run):
    return run.streams.pooled("train")[1]


def save_pictures(folder, image="images/{}.png", mask="masks/{}.png", rows=40):
    arrays = kinds.pictures(rows)
    for row in range(rows):
        for name, pixels in ((image, arrays["x"][row]), (mask, arrays["mask"][row])):
            file = folder / name.format(f"{row:02}")
            file.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(file)
    return arrays


@pytest.mark.parametrize(
    ("kind", "column", "value", "cause"),
    [
        ("labels", "cough", 2, "neither 0 nor 1"),
        ("labels", "fever", "maybe", "neither 0 nor 1"),
        ("survival", "died", 0.5, "neither 0 nor 1"),
        ("survival", "days", -3, "-3 is negative"),
    ],
)
def test_a_bad_cell_is_named_by_its_row(files, kind, column, value, cause):
    rows = kinds.table().astype({column: object})
    rows.loc[6, column] = value
    rows.to_csv("rows.csv", index=False)
    with pytest.raises(fedcl.InputError, match=f"row 8.*{column}.*{cause}"):
        start(kind, files, path="rows.csv")


@pytest.mark.parametrize("words", [("no", "yes"), ("FALSE", "TRUE"), ("0.0", "1.0")])
def test_other_words_for_0_and_1_give_the_same_targets(files, words):
    rows = kinds.table()
    rows[["fever", "cough"]] = np.array(words)[rows[["fever", "cough"]]]
    rows.to_csv("rows.csv", index=False)
    assert targets(start("labels", files, path="rows.csv")).equal(targets(start("labels", files)))


def test_labels_may_be_an_array(files):
    rows = kinds.table()
    np.savez("rows.npz", x=rows[["u", "v"]], y=rows[["fever", "cough"]], **kinds.places())
    run = start("labels", files, path="rows.npz", label="y", features=None)
    assert run.resolved.score == "auroc"
    assert targets(run).sum(0).tolist() == pytest.approx(0.8 * rows[["fever", "cough"]].sum(), 0.15)


@pytest.mark.parametrize(
    "layout",
    [
        {},
        {"mask": "images/{}_mask.png"},
        {"image": "Images/{}.bmp", "mask": "Masks/{}.PNG"},
    ],
)
def test_folders_of_masks_give_what_arrays_give(files, tmp_path, layout):
    np.savez("rows.npz", **save_pictures(tmp_path / "scans", **layout))
    arrays, folders = (
        start("masks", files, path=path, test_path=path, client=None, task=None)
        for path in ("rows.npz", "scans")
    )
    torch.testing.assert_close(folders.streams.pooled("train"), arrays.streams.pooled("train"))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda file: Image.new("L", (8, 9)).save(file), "07.png is 8 x 9, and its image is 8 x 8"),
        (lambda file: file.unlink(), "07.png has no mask"),
        (lambda file: Image.new("L", (8, 8)).save(file, "JPEG"), "07.png is a JPEG"),
    ],
)
def test_a_bad_mask_is_named_by_its_file(files, tmp_path, change, cause):
    save_pictures(tmp_path / "scans")
    change(tmp_path / "scans/masks/07.png")
    with pytest.raises(fedcl.InputError, match=cause):
        start("masks", files, path="scans", client=None, task=None)


def test_a_mask_of_fractions_is_named_by_its_row(files):
    arrays = kinds.pictures() | kinds.places()
    arrays["mask"] = arrays["mask"].astype(float)
    arrays["mask"][6, 0, 0] = 0.5
    np.savez("rows.npz", **arrays)
    with pytest.raises(fedcl.InputError, match=r"index 6.*holds 0\.5"):
        start("masks", files, path="rows.npz")


@pytest.mark.parametrize(("value", "given"), [(255, None), (9, 9)])
def test_an_ignored_class_is_no_output(files, value, given):
    arrays = kinds.pictures() | kinds.places()
    arrays["mask"][:, 0] = value
    np.savez("rows.npz", **arrays)
    run = start("masks", files, path="rows.npz", ignored_class=given)
    assert run.resolved.catalog.output_names == ("0", "1", "2")
    assert (targets(run)[:, 0] == -1).all()
    assert (targets(run)[:, 1:] >= 0).all()


def test_255_is_the_class_of_a_black_and_white_mask(files):
    arrays = kinds.pictures() | kinds.places()
    np.savez("rows.npz", **arrays | {"mask": (arrays["mask"] > 0) * np.uint8(255)})
    assert start("masks", files, path="rows.npz").resolved.catalog.output_names == ("0", "255")


@pytest.mark.parametrize("augment", ["flip", {"kind": "crop", "padding": 2}, "resize"])
def test_a_mask_moves_with_its_image(files, augment):
    values = kinds.scenario("masks", files)
    values["training"]["augment"] = [augment]
    run = Federation(fedcl.load_scenario(values))
    x, y = run.streams.pooled("train")
    x, y = x[y.amax((1, 2)) == 1], y[y.amax((1, 2)) == 1]
    keys = RowKeys(np.zeros(len(x)), np.zeros(len(x)), np.arange(len(x)))
    moved, masks = run.runtime.executor.context.augmenter(x, y, keys)
    is_bright = moved[:, 0] > (x[:, 0][y == 0].mean() + x[:, 0][y == 1].mean()) / 2
    assert (is_bright == (masks == 1)).float().mean() > 0.98
    assert (is_bright == (y == 1)).float().mean() < 0.9


def initial(*arguments):
    assert main(["init", *arguments]) == 0
    return fedcl.load_scenario("scenario.yaml")


def test_init_recognises_survival():
    kinds.table()[["site", "u", "v", "died", "days"]].to_csv("rows.csv", index=False)
    data = initial("rows.csv").data
    assert (data.event, data.duration) == ("died", "days")


def test_init_recognises_several_labels():
    rows = kinds.table()
    labels = {"label_fever": rows.fever, "label_cough": rows.cough}
    pd.DataFrame({"u": rows.u + rows.days / 99} | labels).to_csv("rows.csv", index=False)
    assert initial("rows.csv").data.label == tuple(labels)


@pytest.mark.parametrize("path", ["scans", "rows.npz"])
def test_init_recognises_masks(tmp_path, path):
    np.savez("rows.npz", **save_pictures(tmp_path / "scans"))
    scenario = initial(path)
    assert (scenario.model.kind, Federation(scenario).resolved.score) == ("unet", "dice")

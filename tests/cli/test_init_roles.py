"""`fedcl init` finds the sites and the free text, and leaves out what gives the answer away."""

import json
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from sklearn import datasets

import fedcl
from fedcl.cli import main
from fedcl.core.errors import InputError
from fedcl.data.encoder import Encoder
from fedcl.data.own import guess_encoder, layout

ROWS = 400
RNG = np.random.default_rng(1)
U, V = RNG.normal(size=(2, ROWS)).round(3)
FLAGS = (RNG.random((3, ROWS)) < 0.08) * 1
GRADE = RNG.integers(1, 7, ROWS)
COIN = RNG.integers(2, size=ROWS)
NEAR_U = (U + RNG.normal(0, 0.7, ROWS)).round(3)
ONSET, END = RNG.exponential(50, ROWS).round(), RNG.uniform(20, 60, ROWS).round()
WATCHED = np.minimum(ONSET, END)


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(guess_encoder, "find_spec", lambda name: None)


def init(columns, *flags, path="t.csv"):
    if columns is not None:
        pd.DataFrame(columns).to_csv(path, index=False)
    assert main(["init", path, *flags]) == 0
    return fedcl.load_scenario("scenario.yaml").data


GIVEAWAYS = {
    "flags": ({"a": FLAGS[0], "b": FLAGS[1], "c": FLAGS[2]}, {"label": FLAGS.max(0)}),
    "two codes for it": ({"a": GRADE, "b": np.array(list("-pqrstu"))[GRADE]}, {"y": GRADE > 4}),
    "filled in afterwards": ({"a": np.where(COIN, abs(V) + 1, np.nan)}, {"label": COIN}),
    "a cut": ({"a": NEAR_U}, {"label": NEAR_U > 0.3}),
    "a sum": ({"a": NEAR_U, "b": V}, {"target": NEAR_U + 2 * V}),
    "a product": ({"a": NEAR_U + 9, "b": GRADE}, {"target": (NEAR_U + 9) * GRADE}),
    "follow-up": ({"Follow-up days": END}, {"label": COIN}),
    "a time with early events": ({"time": WATCHED}, {"label": ONSET < END}),
}


@pytest.mark.parametrize("case", GIVEAWAYS)
def test_what_gives_the_answer_away_is_named_and_left_out(case, capsys):
    suspects, answer = GIVEAWAYS[case]
    assert init({"u": U} | suspects | answer).features == ("u",)
    for text in (capsys.readouterr().out, Path("scenario.yaml").read_text()):
        named = "".join(line for line in text.splitlines() if "left out:" in line)
        assert all(repr(name) in named for name in suspects)
        assert "data.features" in named


@pytest.mark.slow
@pytest.mark.parametrize("name", ["iris", "wine", "breast_cancer", "digits", "diabetes"])
def test_an_easy_table_keeps_its_columns_and_its_split(name, capsys):
    frame = getattr(datasets, f"load_{name}")(as_frame=True).frame
    assert len(init(frame).features) == frame.shape[1] - 1
    assert not capsys.readouterr().err


@pytest.mark.parametrize(
    "columns",
    [
        {"apart": COIN * 10 + V, "label": COIN},
        {"duration": END, "label": COIN},
        {"label": U > 0},
    ],
    ids=["a natural gap", "an honest duration", "all there is to learn"],
)
def test_a_column_that_is_no_giveaway_stays(columns):
    assert len(init({"u": U, "v": V} | columns).features) == len(columns) + 1


@pytest.mark.parametrize(("known", "features"), [(True, ("grade", "u")), (False, ("u",))])
def test_on_a_terminal_the_user_decides(monkeypatch, capsys, known, features):
    monkeypatch.setattr("sys.stdin.isatty", lambda: True)
    monkeypatch.setattr("typer.confirm", lambda text, default: known)
    assert init({"u": U, "grade": GRADE, "label": GRADE > 2}).features == features
    assert "'grade' may give the answer away" in capsys.readouterr().out


def test_listed_inputs_are_kept():
    columns = {"u": U, "grade": GRADE, "label": GRADE > 2}
    assert init(columns, "--set", "data.features=[grade]").features == ("grade",)


def test_a_role_given_twice_is_refused(capsys):
    pd.DataFrame({"u": U, "a": FLAGS[0], "b": FLAGS[1]}).to_csv("t.csv", index=False)
    assert main(["init", "t.csv", "--task", "a", "--task", "b"]) == 2
    assert "one column" in capsys.readouterr().err
    assert not Path("scenario.yaml").exists()


WORDS = [f"the parcel from shop {n} was {'fine' if c else 'torn'}" for n, c in enumerate(COIN)]


@pytest.mark.slow
def test_text_beside_numbers_is_learned_without_the_extra(capsys):
    titles = [f"note on order {n}" for n in range(ROWS)]
    data = init({"u": U, "title": titles, "body": WORDS, "label": COIN})
    assert (data.text, data.features) == (("title", "body"), ("u",))
    assert "fedcl[encoders]" in capsys.readouterr().out
    result = fedcl.run("scenario.yaml", "run", overrides=["schedule.rounds_per_task=5"])
    new = pd.DataFrame({"u": 0.0, "title": "note on order", "body": WORDS[:40]})
    assert np.mean(np.array(result.model().predict(new), int) == COIN[:40]) > 0.9


def pictures():
    for label, n in np.ndindex(2, 5):
        Path(f"pictures/{label}").mkdir(parents=True, exist_ok=True)
        Image.new("L", (4, 4), 200 * label + n).save(f"pictures/{label}/{n}.png")
    return init(None, path="pictures")


def test_images_without_the_extra_are_learned_from_pixels(capsys):
    assert pictures().encoder is None
    assert "fedcl[encoders]" in capsys.readouterr().out


def test_weights_that_cannot_be_fetched_leave_a_scenario_that_runs(monkeypatch, capsys):
    def unreachable(*_):
        raise InputError("the hub does not answer")

    monkeypatch.setattr(guess_encoder, "find_spec", lambda name: sys)
    monkeypatch.setattr("fedcl.data.encoder.checkpoint.hub_file", unreachable)
    assert pictures().encoder is None
    assert "--set data.encoder=FOLDER" in capsys.readouterr().out
    Path("scenario.yaml").unlink()
    assert init({"body": WORDS, "label": COIN}).encoder == Encoder(weights="hashed-words")


@pytest.mark.slow
def test_images_start_from_the_pretrained_encoder(monkeypatch, tmp_path):
    import transformers

    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "patch_size": 4}
    transformers.Dinov2Model(transformers.Dinov2Config(image_size=8, **sizes)).save_pretrained("e")
    steps = {"size": {"height": 8, "width": 8}, "resample": 3, "do_normalize": False}
    Path("e/preprocessor_config.json").write_text(json.dumps(steps))
    monkeypatch.setenv("FEDCL_DATA", str(tmp_path / "data"))
    monkeypatch.setattr(guess_encoder, "find_spec", lambda name: sys)
    monkeypatch.setattr(guess_encoder, "IMAGE_ENCODER", str(tmp_path / "e"))
    assert pictures().encoder.weights == str(tmp_path / "e")
    result = fedcl.run("scenario.yaml", "run", overrides=["schedule.rounds_per_task=1"])
    assert len(result.model().predict("pictures")) == 10


PLACES = np.array(["Lyon", "Graz", "Cork", "Gent"])[np.arange(ROWS) // 100]
HOURS = np.tile(pd.date_range("2024-01-01", periods=100, freq="h"), 4)
DAYS = pd.date_range("2024-01-01", periods=ROWS, freq="h")


@pytest.mark.parametrize(
    ("columns", "client"),
    [
        ({"TreatingHospitalCode": PLACES}, "TreatingHospitalCode"),
        ({"date": HOURS, "meter": np.arange(ROWS) // 100, "grade": GRADE}, "meter"),
        ({"date": DAYS.date, "hr": DAYS.hour}, None),
        ({"date": HOURS, "grade": GRADE}, None),
        ({"store_size": GRADE}, None),
        ({"origin": PLACES}, None),
    ],
)
def test_the_site_is_guessed_or_named(columns, client, capsys):
    assert init({"u": U, "label": COIN} | columns).client == client
    assert ("blocks of 'origin'" in capsys.readouterr().out) == ("origin" in columns)


def test_a_number_with_nothing_but_its_time_is_forecast():
    data = init({"date": HOURS, "meter": np.arange(ROWS) // 100, "target": U})
    assert (data.client, data.time, data.window, data.horizon) == ("meter", ("date",), 5, 1)


@pytest.mark.parametrize(("column", "client"), [("site", "site"), ("kind", None)])
def test_a_file_for_each_month_is_a_task_and_no_client(column, client):
    Path("exports").mkdir()
    frame = pd.DataFrame({"u": U, column: RNG.permutation(PLACES), "label": COIN})
    for month in (9, 10):
        frame[month % 2 :: 2].to_csv(f"exports/visits 2024-{month:02}.csv", index=False)
    data = init(None, path="exports")
    assert (data.client, data.task) == (client, "file")


@pytest.mark.parametrize(
    ("stems", "periods", "in_order"),
    [
        (["Jan", "Feb"], True, True),
        (["week 9", "week 10"], True, True),
        (["sales_jan", "sales_feb"], True, False),
        (["12-2023", "01-2024"], True, False),
        (["site_1_2024", "site_2_2024"], False, True),
        (["north 2024-01", "south 2024-01"], False, True),
    ],
)
def test_files_are_periods_by_their_names(stems, periods, in_order):
    assert (layout.are_periods(stems), layout.sort_in_time(stems)) == (periods, in_order)

import math
import re

import numpy as np
import pytest

from attngrad.lab.app import PAGES, read_lesson
from attngrad.lab.pages.heads import EXAMPLES, PLANTABLE
from attngrad.lab.pages.memory import SLIDERS
from attngrad.lab.sheet import Sheet
from tests.lab.answers import post
from tests.lab.driver import number


def values(view, table):
    return np.array([[number(cell["precise"]) for cell in row] for row in view["tables"][table]["rows"]])


def random_head(seed):
    random = np.random.default_rng(seed)
    queries, keys, key_size, value_size, tile = random.permutation(np.arange(1, 9))[:5].tolist()
    tables = {name: random.normal(size=(8, 8)).tolist() for name in ("Q", "K", "V", "dO")}
    sizes = {"queries": queries, "keys": keys, "key_size": key_size, "value_size": value_size, "tile": tile}
    return tables | sizes | {"causal": seed % 2 == 0, "position": 1 + seed // 2}


@pytest.mark.parametrize(
    ("page", "fields"),
    [
        ("softmax", {"preset": "A hidden score"}),
        ("softmax", {"z": [["-inf"] * 3]}),
        *(("head", random_head(seed)) for seed in range(10)),
        ("heads", {"silenced": 3, "causal": True, "mistake": "scale-twice"}),
        ("heads", {"preset": "Worked example"}),
    ],
)
def test_every_sum_that_is_shown_gives_its_cell(page, fields, monkeypatch):
    exact, add = {}, Sheet.add

    def recording(sheet, name, table, *rest, **named):
        exact[name] = table.reshape(-1, table.shape[-1])
        return add(sheet, name, table, *rest, **named)

    monkeypatch.setattr(Sheet, "add", recording)
    checked = 0
    for name, table in post(page, **fields).json["tables"].items():
        for (row, column), value in np.ndenumerate(exact[name]):
            if working := table["rows"][row][column].get("working"):
                python = re.sub(r"\{(.+?)\|(\d+)\|(\d+)\}", r"exact['\1'][\2, \3]", working)
                python = re.sub(r"√(\d)", r"\1**0.5", python).replace(" × ", "*")
                python = re.sub(r"(?<=[\d)\]]) − ", "-", python)
                assert eval(python, {"exact": exact, "exp": math.exp}) == pytest.approx(value, abs=1e-12), working
                checked += 1
    assert checked >= 20


@pytest.mark.parametrize("seed", range(6))
def test_the_last_tile_completes_the_gradients(seed):
    view = post("head", **random_head(seed) | {"position": 64}).json
    assert number(view["figures"]["gap to the full pass"]) < 1e-14
    np.testing.assert_allclose(values(view, "dO·O"), values(view, "dA·A"), rtol=1e-4, atol=1e-14)


@pytest.mark.parametrize("example", EXAMPLES)
@pytest.mark.parametrize("mistake", PLANTABLE)
def test_the_checker_names_every_mistake_on_offer(mistake, example):
    report = post("heads", example=example, mistake=mistake, causal=True).json["report"]
    assert not report["ok"]
    assert [diagnosis["title"] for diagnosis in report["diagnoses"]] == [PLANTABLE[mistake].title]


@pytest.mark.parametrize("fused", [False, True])
def test_the_chart_passes_through_the_peak(fused):
    chart = post("memory", fused=fused).json["chart"]
    tops = np.array([tops for _, tops in chart["bands"]])
    assert (np.diff(tops, axis=0) >= 0).all()
    assert tops[-1, chart["lengths"].index(2048)] == chart["now"][1]
    assert chart["other"] == post("memory", fused=not fused).json["chart"]["bands"][-1][1]


@pytest.mark.parametrize(
    ("page", "fields"),
    [
        ("softmax", {"scores": 8, "z": [[1e6, -1e6] * 4], "dp": [[1e6, 1e-320] * 4]}),
        ("softmax", {"scores": 1, "z": [], "dp": [[]]}),
        ("head", {name: [[1e6, -1e6] * 4] * 8 for name in ("Q", "K", "V", "dO")} | {"queries": 8, "causal": True}),
        ("memory", {name: slider.stops[-1] for name, slider in SLIDERS.items()} | {"capacity": "1 B"}),
        ("memory", dict.fromkeys(SLIDERS, 1) | {"capacity": "1000 PB"}),
        ("memory", dict.fromkeys(SLIDERS, 1) | {"capacity": "1 B"}),
    ],
)
@pytest.mark.filterwarnings("error")
def test_the_extremes_give_finite_answers(page, fields):
    response = post(page, **fields)
    assert response.status_code == 200
    assert not re.search(r"\b(nan|NaN|Infinity)\b", response.text)


def test_the_questions_have_the_answers_that_they_claim():
    def asked(page):
        questions = read_lesson(page)["questions"]
        assert all(question["answer"] in question["choices"] for question in questions)
        return [(post(page, q["preset"]).json, post(page, q["preset"], **q["fields"]).json) for q in questions]

    (shifted, constant, saturated), (same_values, causal, doubled), heads, memory = map(asked, PAGES)
    np.testing.assert_array_equal(*(values(view, "dz (short way)") for view in shifted))
    assert np.abs(values(constant[1], "dz (short way)")).max() < 1e-15
    assert 0 < np.abs(values(saturated[1], "dz (short way)")).max() < 1e-4

    assert np.abs(np.vstack([values(same_values[1], "dQ"), values(same_values[1], "dK")])).max() < 1e-14
    np.testing.assert_array_equal(*(values(view, "dV") for view in same_values))
    assert not values(causal[1], "dQ")[0].any()
    np.testing.assert_allclose(2 * values(doubled[0], "dK"), values(doubled[1], "dK"), rtol=1e-4)

    assert heads[0][1]["figures"]["head 1"] == "same bits"
    assert [after["report"]["wrong"] for _, after in heads[1:]] == [["X", "Wk"], ["X"]]

    assert [view["figures"]["tables"] for view in memory[0]] == ["64.00 MB", "256.00 MB"]
    assert memory[1][1]["figures"]["longest"] == "none"
    assert 30 <= int(memory[2][1]["figures"]["extra arithmetic"].strip("+%")) <= 34

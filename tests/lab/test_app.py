import pytest

from attngrad.lab.app import MAX_REQUEST_BYTES, PAGES, read_lesson
from tests.lab.answers import CLIENT, post


@pytest.mark.parametrize("page", PAGES)
@pytest.mark.parametrize("junk", [None, "", -1, {"a": 1}, [["x"]], "9" * 5000])
def test_every_bad_field_is_named(page, junk):
    lesson = read_lesson(page)
    for field in lesson.get("fields", {}) | lesson["presets"][0]["fields"]:
        response = post(page, **{field: junk})
        assert response.status_code == 422
        assert [fault["field"] for fault in response.json["faults"]] == [field]


def test_all_faults_are_reported_together_with_their_cells():
    faults = post("head", Q=[[0, "a"], [0, 0, 0, "b"]], tile=0).json["faults"]
    assert [(fault["field"], fault["cell"]) for fault in faults] == [("tile", None), ("Q", [0, 1]), ("Q", [1, 3])]


@pytest.mark.parametrize(
    ("request_", "status"),
    [
        ({"json": []}, 400),
        ({"data": "{", "content_type": "application/json"}, 400),
        ({"data": "[" * 50_000, "content_type": "application/json"}, 400),
        ({"data": "{}", "content_type": "text/plain"}, 415),
        ({"json": {"z": "0" * MAX_REQUEST_BYTES}}, 413),
        ({"json": {}, "headers": {"Host": "other.invalid"}}, 400),
    ],
)
def test_requests_that_no_page_sends_are_refused(request_, status):
    assert CLIENT.post("/api/softmax", **request_).status_code == status

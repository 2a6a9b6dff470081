import numpy as np
import pytest


def test_the_worked_examples(screen):
    screen.open("")
    assert screen.table("p") == [[0.5, 0.25, 0.25]]
    assert screen.table("J") == [[0.25, -0.125, -0.125], [-0.125, 0.1875, -0.0625], [-0.125, -0.0625, 0.1875]]
    assert screen.table("row sum") == [[0], [0], [0]]
    assert screen.table("dz (long way)") == screen.table("dz (short way)") == [[0.125, 0.0625, -0.1875]]

    screen.press("Another gradient")
    assert screen.table("dz (long way)") == screen.table("dz (short way)") == [[0, -0.25, 0.25]]

    screen.press("Saturated")
    assert 0 < np.abs(screen.table("J")).max() < 1e-4
    assert screen.figure("largest in J") == "9.08e−5"

    screen.press("A hidden score")
    assert screen.texts("p")[0][3] == screen.texts("dz (short way)")[0][3] == "0"


def test_typing_dragging_and_resizing(screen):
    screen.open("softmax").edit("z", 0, 1, "ln 5")
    assert screen.table("p") == [[0.25, 0.625, 0.125]]
    screen.page.get_by_role("slider", name="Score 2").fill("0")
    assert screen.settled().table("p") == [[0.5, 0.25, 0.25]]
    screen.fill("scores", 4)
    assert screen.table("p") == [[0.4, 0.2, 0.2, 0.2]]


def test_bad_input_is_named_beside_its_field_and_the_page_recovers(screen):
    screen.open("softmax")
    for text, message in [
        ("<img src=x>", "Row 1, column 2: “<img src=x>” is not a number"),
        ("1e99", "too large"),
        ("9" * 100_000, "too long"),
    ]:
        screen.edit("dp", 0, 1, text)
        assert message in screen.fault("dp")
        assert screen.page.locator("main img").count() == 0
        assert screen.cell("dp", 0, 1).locator("input").get_attribute("aria-invalid") == "true"
    screen.fill("scores", 1000)
    assert screen.fault("scores") == "Use a whole number from 1 to 8."

    screen.fill("scores", 1)  # the bad cell leaves the screen, and must not block the way back
    screen.fill("scores", 3)
    assert screen.fault("dp") == screen.fault("scores") == ""
    assert screen.table("dz (short way)") == [[0.25, -0.125, -0.125]]


def test_a_burst_of_keys_ends_on_the_last_value(screen):
    screen.open("softmax").cell("dp", 0, 2).locator("input").select_text()
    screen.page.keyboard.type("-12.5e1")
    assert screen.settled().table("dp·p") == [[pytest.approx(0.75 - 125 / 4)]]


def test_a_lost_server_is_reported_and_the_page_recovers(screen):
    screen.open("softmax").page.route("**/api/*", lambda route: route.abort())
    screen.edit("z", 0, 0, 0)
    assert "not answering" in screen.page.inner_text("#trouble")
    screen.page.unroute("**/api/*")
    screen.edit("z", 0, 1, "-inf")
    assert screen.page.inner_text("#trouble") == ""
    assert screen.table("p") == [[0.5, 0, 0.5]]

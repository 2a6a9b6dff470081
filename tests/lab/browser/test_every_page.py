import pytest

from attngrad.lab.app import PAGES, read_lesson


@pytest.mark.parametrize("name", PAGES)
def test_questions_in_a_narrow_window(screen, name):
    page = screen.page
    page.set_viewport_size({"width": 390, "height": 800})
    screen.open(name)
    for index, question in enumerate(read_lesson(name)["questions"]):
        card = page.locator(".question").nth(index)
        assert not card.get_by_text(question["why"]).is_visible()
        choice = question["choices"][index % 2]
        card.get_by_role("button", name=choice, exact=True).click()
        assert card.get_by_role("status").inner_text().startswith("✓") == (choice == question["answer"])
        assert card.get_by_text(question["why"]).is_visible()
        with page.expect_response("**/api/*") as answer:
            card.get_by_role("button", name="See it").click()
        assert answer.value.ok
        assert answer.value.request.post_data_json.items() >= question["fields"].items()
        assert screen.settled().page.evaluate("document.documentElement.scrollWidth") == 390


@pytest.mark.parametrize("name", ["head", "heads"])
def test_the_diagram_fits_every_window(screen, name):
    screen.open(name)
    for preset in read_lesson(name)["presets"][:2]:
        screen.press(preset["name"])
        for width in 390, 800, 1100, 1440:
            screen.page.set_viewport_size({"width": width, "height": 800})
            screen.page.evaluate("new Promise(requestAnimationFrame)")  # the resize event comes before a frame
            assert screen.page.locator(".scroller").evaluate("room => room.scrollWidth - room.clientWidth") == 0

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

import numpy as np

from attngrad import reference
from attngrad.lab.app import read_lesson

WORKED = {
    "A": [[0.5, 0.5], [0.5, 0.5]],
    "O": [[1.5, 0.5], [1.5, 0.5]],
    "dV": [[0.5, 1], [0.5, 1]],
    "dA": [[2, 1], [0, 2]],
    "dA·A": [[1.5], [1]],
    "dO·O": [[1.5], [1]],
    "dS": [[0.25, -0.25], [-0.5, 0.5]],
    "dQ": [[0.125, -0.125, -0.125, 0.125], [-0.25, 0.25, 0.25, -0.25]],
    "dK": [[0.125, 0.125, -0.25, -0.25], [-0.125, -0.125, 0.25, 0.25]],
}


def test_the_worked_example(screen):
    screen.open("head").press("Worked example")
    assert {name: screen.table(name) for name in WORKED} == WORKED
    screen.switch("Causal mask")
    assert screen.texts("S")[0] == ["0", "−∞"]
    assert screen.table("dV") == [[1, 1], [0, 1]]
    assert screen.table("dS") == [[0, 0], [-0.5, 0.5]]


def test_edits_to_two_queries_and_three_keys(screen):
    screen.open("head")
    fields = read_lesson("head")["presets"][0]["fields"]
    Q, K, V, dO = (np.array(fields[name], float) for name in ("Q", "K", "V", "dO"))
    for name, table in ("Q", Q), ("K", K), ("V", V), ("dO", dO):
        table[1, 0] = -0.75
        screen.edit(name, 1, 0, "-3/4")
    back = reference.attention_backward(dO, reference.attention_forward(Q, K, V))
    for name in "dV", "dA", "dS", "dQ", "dK":
        np.testing.assert_allclose(screen.table(name), getattr(back, name), atol=5e-4)


def test_each_step_shows_its_rule_shapes_and_saved_value(screen):
    screen.open("head")
    for rule, shapes, saved in [
        ("dV = AT dO", "dV 3×2 A 2×3 dO 2×2", "A"),
        ("dA = dO VT", "dA 2×3 dO 2×2 V 3×2", "V"),
        ("dS = A ⊙ (dA − dA·A)", "dS 2×3 A 2×3 dA 2×3", "A"),
        ("dQ = dS K / √d", "dQ 2×4 dS 2×3 K 3×4", "K"),
        ("dK = dST Q / √d", "dK 3×4 dS 2×3 Q 2×4", "Q"),
    ]:
        panel = screen.page.get_by_role("tabpanel")
        assert panel.locator(".rule, dd").all_inner_texts() == [rule, shapes, saved]
        assert screen.page.get_attribute("#flow [data-part=saved]", "data-node") == saved
        assert screen.page.locator(".wire.active").count() == 2
        screen.press("Next step")


def test_pointing_lights_up_the_sources_and_shows_the_sum(screen):
    screen.open("head").press("Worked example")
    screen.cell("dK", 1, 2).hover()
    assert screen.sources() == {("dS", 0, 1), ("dS", 1, 1), ("Q", 0, 2), ("Q", 1, 2)}
    assert screen.working() == "0.25 = (−0.25 × 0 + 0.5 × 1) / √4"
    screen.page.hover("h1")
    assert (screen.sources(), screen.working()) == (set(), "")


def test_the_keyboard_alone(screen):
    screen.open("head").press("Worked example")
    keyboard = screen.page.keyboard
    screen.cell("dV", 0, 0).focus()
    for key in "ArrowDown", "ArrowRight", "ArrowRight":
        keyboard.press(key)
    assert screen.working() == "1 = 0.5 × 0 + 0.5 × 2"
    for key in "Tab", "ArrowDown", "ArrowRight", "4":  # on to dO, and over its last cell
        keyboard.press(key)
    assert screen.settled().table("dV") == [[0.5, 2], [0.5, 2]]
    for key in "Tab", "ArrowLeft":
        keyboard.press(key)
    assert screen.page.get_by_role("tab", selected=True).inner_text().endswith("dK")


def test_the_tiles_add_up_to_the_gradients(screen):
    screen.open("head").press("4 tokens, causal")
    A = screen.texts("A")
    assert screen.texts("A (rebuilt)")[1:3] == [[*A[1][:2], "skip", "skip"], [""] * 4]
    assert screen.table("dV so far") != screen.table("dV")
    for _ in range(3):
        screen.press("Next tile")
    assert (screen.figure("tile"), screen.figure("weights held")) == ("Tile 4 of 4", "4 of 16")
    assert screen.texts("A (rebuilt)")[3] == ["✓", "✓", *A[3][2:]]
    for name in "dQ", "dK", "dV":
        assert screen.table(f"{name} so far") == screen.table(name)

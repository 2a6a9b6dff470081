import numpy as np


def test_the_worked_example_and_its_three_paths(screen):
    screen.open("heads").press("Worked example")
    assert screen.figure("loss") == "0.02153133859"
    screen.press("Sum", role="tab")
    paths = [screen.table(f"dX via {name}") for name in "QKV"]
    assert all(np.any(path) for path in paths)
    np.testing.assert_allclose(np.sum(paths, axis=0), screen.table("dX"), atol=2e-4)
    screen.cell("dX", 5, 2).hover()
    assert screen.sources() == {(f"dX via {name}", 5, 2) for name in "QKV"}


def test_silencing_a_head_leaves_the_others_unchanged(screen):
    screen.open("heads").press("Merge", role="tab")
    before = np.array([screen.table(name) for name in ("dQ", "dK", "dV")])
    screen.choose("silenced", 2)
    assert before[..., 2:4].any()
    before[..., 2:4] = 0
    assert [screen.table(name) for name in ("dQ", "dK", "dV")] == before.tolist()
    assert [screen.figure(f"head {head}") for head in (1, 2, 3)] == ["same bits", "all zero", "same bits"]


def test_a_planted_mistake_is_caught_and_named(screen):
    screen.open("heads")
    assert screen.figure("verdict") == "✓ All five gradients are right"
    screen.page.select_option("[name=mistake]", "dk-not-transposed")
    assert screen.settled().figure("verdict") == "✗ Wrong: dX, dWk"
    assert screen.figure("verdict on dWq") == "✓ right"
    assert "dS is not transposed for dK" in screen.page.inner_text("#diagnoses")

    screen.page.select_option("[name=mistake]", "mask-ignored")
    assert screen.settled().page.is_visible("#unseen")
    screen.switch("Causal mask")
    assert "the mask is ignored" in screen.page.inner_text("#diagnoses")

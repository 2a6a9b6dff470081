import pytest

from attngrad import memory


def test_the_textbook_figures(screen):
    screen.open("memory").press("Textbook block")
    assert (screen.figure("layer"), screen.figure("tables")) == ("192.00 MB", "64.00 MB")
    screen.fill("length", "2,000")
    assert screen.figure("tables") == "256.00 MB"
    screen.fill("length", 1000)
    screen.switch("Fused attention")
    assert (screen.figure("layer"), screen.figure("tables")) == ("128.00 MB", "0 B")
    screen.switch("Recompute")
    assert screen.figure("layer") == "8.00 MB"

    screen.press("7 billion parameters")
    assert float(screen.figure("state").removesuffix(" GB")) == pytest.approx(112, abs=0.1)
    assert screen.figure("state a parameter") == "16"
    screen.choose("precision", "bf16")
    assert screen.figure("state a parameter") == "8"


def test_sliders_move_the_step_across_the_capacity_line(screen):
    def is_under_the_line():
        return float(screen.page.get_attribute("#chart circle", "cy")) > float(
            screen.page.get_attribute("#chart .capacity", "y1")
        )

    screen.open("memory")
    assert (screen.figure("verdict"), is_under_the_line()) == ("fits", True)
    for name in "Length", "Layers":
        screen.page.get_by_role("slider", name=name).press("ArrowRight")
    ledger = memory.account(memory.GPTShape(16, 12, 768), batch=8, length=3072, attention="plain")
    assert screen.settled().figure("peak") == f"{ledger.peak / 1e9:.2f} GB"
    assert screen.figure("longest") == f"{memory.largest(ledger, 'length', '24GiB'):,}"
    assert (screen.figure("verdict"), is_under_the_line()) == ("does not fit", False)
    assert screen.page.locator("#chart polygon").count() == 6


def test_bad_sizes_are_named_beside_their_fields(screen):
    screen.open("memory")
    screen.fill("capacity", "<b>lots</b>")
    screen.fill("batch", 10**30)
    assert "'<b>lots</b>'" in screen.fault("capacity")
    assert screen.fault("batch") == "Use a whole number from 1 to 4,096."
    screen.press("GPT-2 small")
    assert (screen.fault("capacity"), screen.fault("batch"), screen.figure("verdict")) == ("", "", "fits")

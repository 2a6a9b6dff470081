"""How long the lab takes from an edit to the painted result, in headless Chromium.

python -m benchmarks.lab                                     # exits 1 if a median is 100 ms or more
python -m benchmarks.lab --screenshot docs/images/lab.png    # the picture in the docs
"""

import argparse
import statistics
import sys

from tests.lab.driver import Screen, chromium, running_lab

TARGET_MS = 100
EDITS = 21
LARGEST_HEAD = {"queries": 8, "keys": 8, "key_size": 8, "value_size": 8}

# The label, the page, fields to fill first, the input to edit, and the two values that it alternates between.
CASES = [
    ("softmax, 3 scores", "softmax", {}, '[data-table="z"] input', ["1", "2"]),
    ("softmax, 8 scores", "softmax", {"scores": 8}, '[data-table="z"] input', ["1", "2"]),
    ("one head, 2×3", "head", {}, '[data-table="Q"] input', ["2", "3"]),
    ("one head, every size 8", "head", LARGEST_HEAD, '[data-table="Q"] input', ["2", "3"]),
    ("one head, resized between 7 and 8", "head", LARGEST_HEAD, "[name=keys]", ["7", "8"]),
    ("many heads, a mistake planted", "heads", {}, "[name=mistake]", ["scale-twice", "dk-not-transposed"]),
    ("memory, the length", "memory", {}, "[name=length]", ["3000", "5000"]),
]

FILL_CELLS = """(inputs) => inputs.forEach((input, index) => {
    input.value = Math.sin(index * index).toFixed(1);
    input.dispatchEvent(new Event("input", { bubbles: true }));
})"""

# A task queued from an animation frame runs once that frame is laid out and painted.
TIME_AN_EDIT = """(input, value) => new Promise((resolve) => {
    const main = document.querySelector("main"), start = performance.now();
    const observer = new MutationObserver(() => {
        if (main.ariaBusy === "true") return;
        observer.disconnect();
        requestAnimationFrame(() => setTimeout(() => resolve(performance.now() - start)));
    });
    observer.observe(main, { attributeFilter: ["aria-busy"] });
    input.value = value;
    input.dispatchEvent(new Event("input", { bubbles: true }));
})"""


def time_edits(screen: Screen) -> bool:
    medians = []
    for label, page, fields, selector, values in CASES:
        screen.open(page)
        for field, value in fields.items():
            screen.fill(field, value)
        screen.page.locator(".cell input").evaluate_all(FILL_CELLS)
        edited = screen.settled().page.locator(selector).first
        edited.scroll_into_view_if_needed()
        times = [edited.evaluate(TIME_AN_EDIT, values[edit % 2]) for edit in range(EDITS)]
        medians.append(statistics.median(times))
        print(f"{label:36} median {medians[-1]:4.0f} ms, slowest {max(times):4.0f} ms")
    return max(medians) < TARGET_MS


def photograph(screen: Screen, path: str) -> None:
    screen.open("head").press("dK", role="tab")
    screen.page.locator("#bench ~ section").evaluate_all("rest => rest.forEach((part) => part.remove())")
    screen.cell("dK", 1, 2).hover()
    screen.page.screenshot(path=path, animations="disabled")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--screenshot", metavar="FILE", help="save a picture instead of timing")
    path = parser.parse_args().screenshot
    with running_lab("--port", "0", "--no-browser") as (_, address), chromium() as browser:
        page = browser.new_page(viewport={"width": 1360, "height": 926}, device_scale_factor=1.5 if path else 1)
        if not path:
            return 0 if time_edits(Screen(page, address)) else 1
        photograph(Screen(page, address), path)
        return 0


if __name__ == "__main__":
    sys.exit(main())

"""Starts the lab as a user does, and drives it in the system's Chromium."""

import os
import re
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

from playwright.sync_api import sync_playwright

import attngrad

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


@contextmanager
def running_lab(*arguments, **environment):
    """The process of `attngrad lab`, and the address that it printed."""
    environment = os.environ | environment | {"PYTHONPATH": str(Path(attngrad.__file__).parents[1])}
    command = [sys.executable, "-m", "attngrad", "lab", *arguments]
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process, re.search(r"http://\S+", process.stdout.readline())[0]
        finally:
            process.kill()


@contextmanager
def chromium():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=QUIET)


def number(text):
    return float(text.replace("≈", "").replace("−", "-").replace("∞", "inf"))


class Screen:
    """A browser tab on the lab. Each action returns once its result is drawn."""

    def __init__(self, page, address):
        self.page, self.address = page, address

    def open(self, name):
        self.page.goto(self.address + name)
        return self.settled()

    def settled(self):
        self.page.wait_for_selector("main[aria-busy=false]")
        return self

    def press(self, button, role="button"):
        self.page.get_by_role(role, name=button).first.click()
        self.settled()

    def switch(self, label):
        self.press(label, role="switch")

    def choose(self, field, value):
        self.page.locator(f'label:has([name="{field}"][value="{value}"])').click()
        self.settled()

    def fill(self, field, text):
        self.page.fill(f'[name="{field}"]', str(text))
        self.settled()

    def cell(self, table, row, column):
        return self.page.locator(f'.cell[data-name="{table}"][data-row="{row}"][data-column="{column}"]:visible').first

    def edit(self, table, row, column, text):
        self.cell(table, row, column).locator("input").fill(str(text))
        self.settled()

    def texts(self, table):
        grid = self.page.locator(f'.numbers[data-table="{table}"]:visible').first
        return grid.evaluate("grid => [...grid.children].map(row => [...row.children].map(cell => cell.textContent))")

    def table(self, table):
        return [[number(text) for text in row] for row in self.texts(table)]

    def figure(self, name):
        return self.page.locator(f'[data-figure="{name}"]').first.text_content()

    def fault(self, field):
        return self.page.locator(f'[data-fault="{field}"]').inner_text()

    def sources(self):
        """The cells that are lit up, as (table, row, column)."""
        cells = self.page.locator(".source").evaluate_all("cells => cells.map(cell => ({...cell.dataset}))")
        return {(cell["name"], int(cell["row"]), int(cell["column"])) for cell in cells}

    def working(self):
        """The sum on show, without the labels under its numbers."""
        script = "panel => [...panel.childNodes].map(part => (part.firstChild ?? part).textContent).join('')"
        return self.page.locator("#working").evaluate(script)

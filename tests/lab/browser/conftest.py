import os

import pytest

from tests.lab.driver import CHROMIUM, Screen, chromium, running_lab


@pytest.fixture(scope="module")
def browser():
    if CHROMIUM is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("there is no chromium on PATH")
    with chromium() as browser:
        yield browser


@pytest.fixture(scope="session")
def address():
    with running_lab("--port", "0", "--no-browser") as (_, address):
        yield address


@pytest.fixture(scope="module")
def context(browser):
    context = browser.new_context(reduced_motion="reduce")
    context.set_default_timeout(20_000)
    return context


@pytest.fixture
def screen(context, address):
    """Also fails a test in which a script raised, a file was missing or refused, or another host was asked."""
    page, problems = context.new_page(), []
    page.on("pageerror", problems.append)
    page.on("console", lambda message: "Content Security Policy" in message.text and problems.append(message.text))
    page.on("request", lambda request: request.url.startswith(address) or problems.append(request.url))
    page.on("response", lambda response: response.status in (404, 500) and problems.append(response.url))
    yield Screen(page, address)
    page.close()
    assert problems == []

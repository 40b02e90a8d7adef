import shutil

import pytest
from playwright.sync_api import sync_playwright

import tvm_npu
from tests.samples import SHAPES


@pytest.fixture(scope="session")
def min_sram_build():
    """The bundled model, optimized for size so that it has cascades."""
    return tvm_npu.build(SHAPES, "ethos-u55-128", sram_budget="min")


@pytest.fixture(scope="session")
def default_build():
    return tvm_npu.build(SHAPES, "ethos-u55-128")


@pytest.fixture(scope="module")
def browser():
    if not (program := shutil.which("chromium")):
        pytest.skip("chromium is not on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture
def open_page(browser, tmp_path):
    """A function that opens HTML offline. The test fails if the page makes a request or logs a message."""
    context = browser.new_context(offline=True, viewport={"width": 1130, "height": 900})
    unexpected_events = []

    def open_html(html, theme="light"):
        path = tmp_path / "page.html"
        path.write_text(html, encoding="utf-8")
        page = context.new_page()
        page.emulate_media(color_scheme=theme)
        for event in ("console", "pageerror", "dialog"):
            page.on(event, lambda payload: unexpected_events.append(str(payload)))
        page.on("request", lambda request: request.url == path.as_uri() or unexpected_events.append(request.url))
        page.goto(path.as_uri())
        return page

    yield open_html
    context.close()
    assert not unexpected_events

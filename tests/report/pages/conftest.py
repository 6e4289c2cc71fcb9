import shutil

import pytest


@pytest.fixture(scope="module")
def browser():
    if (chromium := shutil.which("chromium")) is None:
        pytest.skip("needs chromium on PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def visit(browser):
    """Open a file offline. The test fails if the page raises, or asks for anything else."""
    context, faults = browser.new_context(offline=True), []

    def open_page(path, width=1280, theme="light"):
        page = context.new_page()
        page.set_viewport_size({"width": width, "height": 720})
        page.emulate_media(color_scheme=theme)
        page.on("pageerror", faults.append)
        page.on("dialog", faults.append)
        page.on("console", lambda message: message.type == "error" and faults.append(message.text))
        page.on(
            "request", lambda request: request.url != path.as_uri() and faults.append(request.url)
        )
        page.goto(path.as_uri())
        return page

    yield open_page
    context.close()
    assert faults == []


@pytest.fixture
def open_page(visit, tmp_path):
    def open_it(make, **settings):
        (path := tmp_path / "page.html").write_text(make(), encoding="utf-8")
        return visit(path, **settings)

    return open_it

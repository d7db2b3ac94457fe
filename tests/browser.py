"""Opening a page that ma2rl wrote in a real browser, with no network."""

import contextlib
import shutil
from pathlib import Path

import pytest

NAMES = ("chromium", "chromium-browser", "google-chrome")
QUIET_FLAGS = (
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
)
TIMEOUT_MS = 120_000  # Only a hang should reach it, even on a loaded machine.
FIRST_PAINT = """new Promise((painted) => {
  new PerformanceObserver(() => painted()).observe({type: "paint", buffered: true});
})"""


@contextlib.contextmanager
def open_page(path, **options):
    """Yield a Playwright page that shows the file. `options` go to `browser.new_context`.

    On leaving, the test fails if the page logged an error, threw, opened a dialog, or asked for
    anything besides its own file.
    """
    playwright = pytest.importorskip("playwright.sync_api", reason="playwright is not installed")
    executable = next(filter(None, map(shutil.which, NAMES)), None)
    if executable is None:
        pytest.skip("no Chromium is on PATH")
    address, problems = Path(path).resolve().as_uri(), []

    def on_request(route):
        if route.request.url == address:
            route.continue_()
        else:
            problems.append(f"request: {route.request.url}")
            route.abort()

    def on_console(message):
        if message.type == "error":
            problems.append(f"console: {message.text}")

    def on_dialog(dialog):
        problems.append(f"dialog: {dialog.message}")
        dialog.dismiss()

    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=executable, args=QUIET_FLAGS)
        with contextlib.closing(browser):
            context = browser.new_context(offline=True, **options)
            context.set_default_timeout(TIMEOUT_MS)
            context.route("**/*", on_request)
            page = context.new_page()
            page.on("console", on_console)
            page.on("dialog", on_dialog)
            page.on("pageerror", lambda error: problems.append(f"exception: {error}"))
            page.goto(address)
            page.evaluate(FIRST_PAINT)  # Until then, Chromium drops key presses.
            yield page
    assert not problems, problems

"""Open a report in a browser."""

from contextlib import contextmanager
from pathlib import Path


@contextmanager
def open_report(browser, output_directory, width=1200):
    """Open the report, and assert that it makes no request, logs no error and executes no dataset text."""
    page, events = browser.new_page(viewport={"width": width, "height": 900}), []
    address = Path(output_directory.get_uri("report.html")).as_uri()
    page.on(
        "request", lambda request: request.url.startswith(("data:", address)) or events.append(request.url)
    )
    page.on("console", lambda message: events.append(message.text))
    page.on("pageerror", lambda error: events.append(error))
    page.set_default_timeout(180_000)  # milliseconds, for a saturated machine
    page.goto(address)
    yield page
    assert page.evaluate("window.ran") is None
    assert events == []
    page.close()


def read_rows(page, selector):
    """Return the text of the cells of each visible row of the tables at `selector`, without headers."""
    return page.eval_on_selector_all(
        f"{selector} tr:has(td):visible",
        "rows => rows.map(row => [...row.cells].map(cell => cell.innerText))",
    )

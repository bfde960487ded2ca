import shutil
from pathlib import Path

import pytest

import dagreplay
from tests.analysis.test_reports import hostile_run
from tests.support.traces import FIXTURE

pytestmark = pytest.mark.integration


@pytest.fixture
def open_page():
    playwright = pytest.importorskip("playwright.sync_api")
    if not (program := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("needs chromium on PATH")
    problems = []
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=program, args=["--disable-background-networking"])

        def opened(path):
            page = browser.new_page()
            page.on("pageerror", problems.append)
            page.on("console", lambda message: problems.append(message.text) if message.type == "error" else None)
            page.on(
                "request", lambda request: None if request.url.startswith("file:") else problems.append(request.url)
            )
            page.goto(path.resolve().as_uri())
            page.wait_for_selector(".main-svg")
            return page

        yield opened
        browser.close()
    assert problems == []


def test_every_chart_of_each_kind_of_page_draws_offline(open_page):
    trace = dagreplay.example_trace(6)
    first, second = (
        dagreplay.simulate(trace, name, lanes=2, settings={"replicas": n}) for n, name in enumerate("ab", 1)
    )
    sweep = dagreplay.sweep(FIXTURE, vary={"lanes": [1, 2], "router": ["session", "prefix"]}, ttft_ms=50)
    dagreplay.inspect(trace, out=(overview := Path("overview.html")))
    for path in (dagreplay.report(first), dagreplay.report(first, second), dagreplay.report(sweep), overview):
        page = open_page(path)
        assert page.locator(".chart").count() == page.locator(".chart:has(.trace)").count() > 0
        buttons = [button.get_attribute("data-title").lower() for button in page.locator(".modebar-btn").all()]
        assert "zoom" in buttons
        assert not [title for title in buttons if "cloud" in title or "share" in title]


def test_choosing_another_play_redraws_the_timeline(open_page):
    page = open_page(dagreplay.report(dagreplay.simulate(FIXTURE, "run")))
    rows = page.locator(".chart").first.locator(".ytick")
    assert rows.all_text_contents() == ["root", "child", "background"]
    page.select_option("select", index=1)
    assert rows.all_text_contents() == ["root", "child"]


def test_markup_in_an_id_stays_text_in_the_browser(open_page):
    page = open_page(dagreplay.report(hostile_run()))
    assert page.evaluate("window.hacked") is None
    assert page.locator("main img, main .plot a").count() == 0
    assert "<script>window.hacked=1</script>" in page.inner_text("main")

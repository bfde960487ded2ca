import re
import shutil
from datetime import UTC, datetime
from itertools import pairwise
from pathlib import Path

import pytest

import dagreplay
from tests.analysis.test_reports import hostile_run
from tests.support.traces import FIXTURE, edge, row, synthetic, write_trace

pytestmark = pytest.mark.integration
at_both_widths = pytest.mark.parametrize("width", [390, 1280])
KINDS = ("run", "failed", "pair", "several", "sweep", "overview")


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    if not (program := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("needs chromium on PATH")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=program, args=["--disable-background-networking"])


@pytest.fixture
def open_page(browser):
    problems, pages = [], []

    def opened(path, width=1280, scheme="light"):
        pages.append(page := browser.new_page(viewport={"width": width, "height": 900}, color_scheme=scheme))
        page.on("pageerror", problems.append)
        page.on("console", lambda message: problems.append(message.text) if message.type == "error" else None)
        page.on("request", lambda request: None if request.url.startswith("file:") else problems.append(request.url))
        page.goto(path.resolve().as_uri())
        page.wait_for_selector(".main-svg")
        return page

    yield opened
    for page in pages:
        page.close()
    assert problems == []


@pytest.fixture(scope="module")
def pages(tmp_path_factory):
    folder = tmp_path_factory.mktemp(
        "a-folder-with-a-name-that-is-far-too-long-for-one-line-of-a-phone".replace("-", "")
    )
    trace = dagreplay.convert(dagreplay.example_trace(12), folder / "agents.jsonl")
    runs = [dagreplay.simulate(trace, folder / str(n), lanes=3, settings={"replicas": n}) for n in range(1, 5)]
    failed = dagreplay.simulate(trace, folder / "failed", server="random", settings={"error_rate": 0.01}, lanes=2)
    vary = {"lanes": [1, 2, 3], "router": ["session", "prefix"]}
    dagreplay.inspect(trace, lanes=3, out=folder / "overview.html")
    return {
        "run": dagreplay.report(runs[1]),
        "failed": dagreplay.report(failed),
        "pair": dagreplay.report(runs[0], failed),
        "several": dagreplay.report(*runs),
        "sweep": dagreplay.report(dagreplay.sweep(trace, folder / "sweep", vary=vary, ttft_ms=500, jobs=1)),
        "overview": folder / "overview.html",
    }


def point_at(page, plot, x, y):
    """Moves the mouse to a point given in the plot's own units, and returns the hover's text."""
    plot.scroll_into_view_if_needed()
    where = plot.evaluate(
        """(plot, [x, y]) => {
            const [box, {xaxis, yaxis}] = [plot.getBoundingClientRect(), plot._fullLayout];
            return [box.left + xaxis._offset + xaxis.d2p(x), box.top + yaxis._offset + yaxis.d2p(y)];
        }""",
        [x, y],
    )
    page.mouse.move(0, 0)
    plot.locator(".hovertext").wait_for(state="detached")
    page.mouse.move(*where)
    plot.locator(".hovertext").wait_for(timeout=5000)
    return " ".join(plot.locator(".hovertext .line").all_text_contents() or [plot.locator(".hovertext").text_content()])


SPILLED = """() => [...document.querySelectorAll("main :is(h1, p, td, th, select, .card, .plot)")].filter((item) => {
    const [box, outer] = [item, item.closest("section, main")].map((element) => element.getBoundingClientRect());
    const isCut = !item.matches("select, .plot") && item.scrollWidth > item.clientWidth + 1;
    return box.width && (isCut || box.right > outer.right + 1 || box.right > document.documentElement.clientWidth);
}).map((item) => item.outerHTML.slice(0, 200))"""


@pytest.mark.parametrize("kind", KINDS)
def test_nothing_is_clipped_at_any_width(open_page, pages, kind):
    page = open_page(pages[kind], 390)
    for width in (390, 1000, 1280, 1920):
        page.set_viewport_size({"width": width, "height": 900})
        page.wait_for_function(
            "() => [...document.querySelectorAll('.plot')].every((p) => p._fullLayout.width - p.clientWidth < 2)"
        )
        assert page.evaluate(SPILLED) == []
        assert page.evaluate("document.documentElement.scrollWidth") <= width


@at_both_widths
@pytest.mark.parametrize("kind", KINDS)
def test_every_chart_draws_offline_with_readable_axes_and_hovers(open_page, pages, kind, width):
    page = open_page(pages[kind], width)
    assert page.locator(".chart").count() == page.locator(".chart:has(.trace)").count() > 0
    buttons = page.eval_on_selector_all(".modebar-btn", "all => all.map((b) => b.dataset.title.toLowerCase())")
    assert "zoom" in buttons
    assert not [title for title in buttons if "cloud" in title or "share" in title]
    plots = page.eval_on_selector_all(
        ".plot",
        """all => all.map((plot) => ({
            room: plot._fullLayout._size.w,
            axes: ["x", "y"].map((name) => ({
                title: plot._fullLayout[name + "axis"].title.text,
                isLog: plot._fullLayout[name + "axis"].type === "log",
                ticks: [...plot.querySelectorAll(`.${name}tick text`)].map((tick) => tick.textContent),
            })),
            edges: [...plot.querySelectorAll(".xtick text")].map((tick) => tick.getBoundingClientRect())
                .map((box) => [box.left, box.right]),
            hovers: plot.data.filter((trace) => trace.hoverinfo !== "skip")
                .flatMap((trace) => trace.hovertext ?? [trace.hovertemplate ?? "None"]),
        }))""",
    )
    for plot in plots:
        assert plot["room"] > 180
        assert not [text for text in plot["hovers"] if re.search(r"\b(None|null|nan|undefined)\b", text)]
        assert all(re.search(r"%|\d (m?s|min|h)\b|token|request", text) for text in plot["hovers"])
        if plot["axes"][0]["isLog"]:
            assert all(before[1] < after[0] for before, after in pairwise(sorted(plot["edges"])))
        for axis in plot["axes"]:
            if axis["isLog"]:
                assert len(axis["ticks"]) >= 2
                assert all(re.fullmatch(r"[\d.]+([kMG]| (µs|ms|s|min|h))?", tick) for tick in axis["ticks"])
            if axis["title"] in ("lane", "lanes"):
                assert axis["ticks"]
                assert all(tick.isdigit() for tick in axis["ticks"])


@at_both_widths
@pytest.mark.parametrize("kind", ["failed", "sweep"])
def test_a_page_and_its_charts_follow_the_theme(open_page, pages, kind, width):
    def brightness(selector, style):
        colour = page.eval_on_selector(selector, f"item => getComputedStyle(item).{style}")
        return sum(map(int, re.findall(r"\d+", colour)[:3])) / 3

    page = open_page(pages[kind], width, "dark")
    for is_dark in (True, False):
        page.emulate_media(color_scheme="dark" if is_dark else "light")
        page.wait_for_function(
            "dark => document.querySelector('.plot')._fullLayout.font.color.includes('e5') == dark", arg=is_dark
        )
        grounds = [brightness(selector, "backgroundColor") for selector in ("body", "section", ".main-svg")]
        inks = [brightness("td", "color"), brightness(".xtick text", "fill")]
        assert (max(grounds) < 60 and min(inks) > 180) if is_dark else (min(grounds) > 220 and max(inks) < 80)


@pytest.mark.parametrize("kind", KINDS)
def test_a_page_says_what_was_run(open_page, pages, kind):
    text = open_page(pages[kind]).inner_text("main")
    assert re.search(r"agents\.jsonl.*lanes [123]", text, re.DOTALL)
    assert (str(datetime.now(UTC).year) in text, "simulated" in text, "None" in text) == (True, True, False)


@at_both_widths
def test_a_sweeps_plot_marks_the_misses_of_its_table_and_the_winner_is_named(open_page, width):
    trace = synthetic("chains --plays 16 --turns 3 --delay-ms 0")
    vary = {"lanes": [1, 2, 4, 8], "max_sequences": [2, 4]}
    sweep = dagreplay.sweep(trace, server={"step": {"base_ms": 10}}, vary=vary, ttft_ms=30, itl_ms=11, jobs=1)
    page = open_page(sweep.folder / "report.html", width)
    in_table = page.locator("tr:has(mark:text-is('misses')) td:first-child").all_text_contents()
    marks = page.eval_on_selector_all(
        ".plot", "all => all.map((plot) => plot.data.find((trace) => trace.name === 'misses the targets').x)"
    )
    assert sorted(map(int, in_table)) == [4, 8, 8]
    assert all(sorted(marked) == [4, 8, 8] for marked in marks)
    assert "attainment" in page.locator(".plot").first.locator(".ytitle").text_content()
    assert "TTFT 30 ms, ITL 11 ms for 90%" in page.inner_text("main")
    assert page.locator(".verdict.good").first.inner_text() == "Best: max_sequences=4, with lanes=4."
    assert "misses" in point_at(page, page.locator(".plot").first, 4, sweep.rows[4]["attainment"])


@at_both_widths
@pytest.mark.parametrize("vary", [{"lanes": [1]}, {"router": ["session", "prefix"]}])
def test_a_sweep_with_no_answer_is_not_green(open_page, vary, width):
    page = open_page(dagreplay.sweep(FIXTURE, vary=vary, ttft_ms=0.01, jobs=1).folder / "report.html", width)
    assert (page.locator(".good").count(), page.locator(".verdict.bad").count()) == (0, 1)


def test_a_comparison_keeps_each_runs_warnings(open_page, pages):
    text = open_page(pages["pair"]).inner_text("main")
    assert ("B: First failure" in text, "Failures in B" in text, "B: FAILED" in text) == (True, True, True)


@at_both_widths
def test_a_bar_answers_a_hover_anywhere_with_its_own_request(open_page, width):
    rows = (
        row("long", output=50),
        row("next", edge("long", 0), output=30),
        row("aside", edge("long", 120, "spawn", "dispatch"), session="side", output=1),
        row("huge", edge("next", 40), ids=range(100)),
    )
    server = {"max_sequences": 1, "block_tokens": 4, "context_tokens": 99, "step": {"base_ms": 10}}
    page = open_page(dagreplay.report(dagreplay.simulate(write_trace(*rows), "run", server=server)), width)
    plot = page.locator(".plot").first
    for at_s in (0.005, 0.25, 0.495):
        assert point_at(page, plot, at_s, 0).startswith("long (ok)")
    assert point_at(page, plot, 0.505, 0).startswith("next (ok) delay 0 ms from the completion of long")
    aside = point_at(page, plot, 0.3, 1)
    assert ("aside" in aside, "delay 120 ms" in aside, "queued for 380 ms" in aside) == (True, True, True)
    assert re.match(r"huge \(error\) delay 40 ms.*needs 401 tokens", point_at(page, plot, 0.85, 0))
    box = plot.locator(".hovertext").bounding_box()
    assert 0 <= box["x"] <= width - box["width"]
    assert "failed" in plot.locator(".legendtext").all_text_contents()


@at_both_widths
def test_plays_with_failures_and_the_slowest_can_be_picked(open_page, pages, width):
    run = dagreplay.load_run(pages["failed"].parent)
    page = open_page(pages["failed"], width)
    listed = [text.partition(":")[0] for text in page.locator("option").all_text_contents()]
    failed = set(run.records.filter(status="error")["play_id"])
    assert failed == set(listed[: len(failed)]) != set()
    assert max(run.plays.to_dicts(), key=lambda play: play["end_s"] - play["start_s"])["play_id"] in listed
    assert "failed" in page.locator(".plot").first.locator(".legendtext").all_text_contents()


@at_both_widths
def test_the_picker_and_the_chart_stay_in_step_after_back(open_page, width):
    page = open_page(dagreplay.report(dagreplay.simulate(FIXTURE, "run")), width)
    rows = page.locator(".chart").first.locator(".ytick")
    assert rows.all_text_contents() == ["root", "child", "background"]
    page.select_option("select", index=1)
    assert rows.all_text_contents() == ["root", "child"]
    Path("other.html").write_text("<p>elsewhere</p>")
    page.goto(Path("other.html").resolve().as_uri())
    page.go_back()
    page.wait_for_selector(".main-svg")
    assert (page.locator("select").input_value()[:2], rows.all_text_contents()) == ("b:", ["root", "child"])


def test_markup_in_an_id_stays_text_in_the_browser(open_page):
    page = open_page(dagreplay.report(hostile_run()), 390)
    assert "</a>" in point_at(page, page.locator(".plot").first, 0.001, 0)
    assert page.evaluate("window.hacked") is None
    assert page.locator("main img, main .plot a").count() == 0
    assert "<script>window.hacked=1</script>" in page.inner_text("main")
    assert page.evaluate(SPILLED) == []

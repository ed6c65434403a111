"""The page in a real browser."""

import shutil

import pytest

from feint.core.figures import Gallery, Picture, Strip
from feint.report import write_report
from tests.report.samples import figures, result, save, study, summary

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="no chromium on PATH")

MARKUP = '"></svg><script>document.title=1</script><img src=x> $\\frac{a$ & 猫'
RUNS = {
    "one": lambda: (summary(result()), figures()),
    "fifty": lambda: (study(), figures()),
    "long names": lambda: (study(2, "x" * 150), figures("y" * 150, "z" * 150)),
}


@pytest.fixture(scope="module")
def browser():
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM)


@pytest.fixture
def opened(browser, tmp_path):
    """Opens a run's report with everything unfolded, and fails on any error or request."""
    page, complaints, out = browser.new_page(offline=True), [], tmp_path / "report.html"
    page.on("console", lambda message: complaints.append(message.text))
    page.on("pageerror", lambda error: complaints.append(error))
    page.on("request", lambda request: request.url == out.as_uri() or complaints.append(request.url))

    def open_report(run, drawn):
        write_report([save(tmp_path, run, drawn)], out)
        page.goto(out.as_uri())
        page.locator("details").evaluate_all("all => all.forEach(details => details.open = true)")
        return page

    yield open_report
    page.close()
    assert complaints == []


@pytest.mark.parametrize("name", RUNS)
def test_every_figure_is_drawn_and_nothing_overflows(opened, name):
    page = opened(*RUNS[name]())
    for width in (1280, 360):
        page.set_viewport_size({"width": width, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") == width
        assert page.locator("#figures figure.card").count() == 5
        charts = page.locator("#figures svg").evaluate_all(
            "all => all.map(svg => [svg.getBoundingClientRect().width, svg.innerHTML.includes('#2f5fd0')])"
        )
        assert [across > 250 and has_series for across, has_series in charts] == [True] * 3
        pictures = page.locator("img").evaluate_all(
            "all => all.map(img => Math.min(img.naturalWidth, img.width))"
        )
        assert len(pictures) == 12 and min(pictures) > 60


def test_users_text_stays_text(opened):
    run = study(2, MARKUP)
    run.title = run.command = MARKUP
    page = opened(run, figures(MARKUP, MARKUP))
    assert page.locator("script").count() == 0
    assert page.locator("img").count() == 12
    assert page.title().startswith(MARKUP)
    assert page.locator("h1").text_content() == page.locator("pre").text_content() == MARKUP
    assert page.locator("#figures svg").first.locator("text").all_text_contents().count(MARKUP) == 2


def test_only_embedded_images_are_shown(opened):
    pictures = [Picture(image=uri, caption="") for uri in ("photo.png", "data:text/html,hello")]
    page = opened(summary(), [Gallery(title="Examples", strips=[Strip(title="one", pictures=pictures)])])
    assert page.locator(".strip").count() == 1
    assert page.locator("img").count() == 0

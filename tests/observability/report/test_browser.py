"""The page in Chromium, with no network."""

import math
import shutil
from pathlib import Path

import pytest
from playwright.sync_api import sync_playwright

from outlast_observability.report.drawing import BLUE, RED, RUN_COLOURS
from outlast_observability.report.page import page_of, summaries_of
from tests.conftest import unavailable
from tests.observability.report.script import Script, started

HTML = """<img src=x onerror="document.title='run'"><script>alert(1)<\\script>{{7*7}}$x^$"""
USUAL_CHARTS = ["Loss", "Validation loss", "Gradient norm", "Learning rate", "Tokens per second"]


@pytest.fixture(scope="module")
def browser():
    names = "chromium-headless-shell", "chromium", "chromium-browser", "google-chrome"
    if not (program := next(filter(None, map(shutil.which, names)), None)):
        unavailable("needs Chromium on PATH, such as Debian's chromium-headless-shell")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture
def show(browser, tmp_path):
    """Opens a report, and afterwards checks that it asked for nothing and raised no error."""
    file, requests, errors = tmp_path / "report.html", set(), []
    with browser.new_context(offline=True, viewport={"width": 1280, "height": 800}) as context:
        page = context.new_page()
        page.on("request", lambda request: requests.add(request.url))
        page.on("console", lambda message: errors.append(message.text))

        def open_report(*scripts):
            outputs = [script.store() for script in scripts]
            file.write_text(page_of(summaries_of(outputs, scripts[0].now)))
            page.goto(file.as_uri())
            return page

        yield open_report
    assert (requests, errors) == ({file.as_uri()}, [])


def eventful(output):
    script = started(output).train(1, validation_loss=2.5).train(99).commit().lose()
    script.wait(30).launch(nodes=2, after=95).train(100).train(8, loss=9.0).roll_back(196)
    return script.wait(10).launch(nodes=2, after=100).train(200, loss=1.5).commit().wait(3)


def chart(page, title):
    return page.get_by_role("img", name=title, exact=True)


def titles(page):
    return page.locator("figcaption h2").all_inner_texts()


def test_health_and_the_cost_of_failures_are_on_the_first_screen_at_any_width(show, tmp_path):
    page = show(eventful(tmp_path / ("long-name" * 12)))
    assert page.locator(".verdict").inner_text() == "Healthy The last step ended 3.0 s ago."
    failures = page.locator(".figures div", has_text="Failures")
    assert " ".join(failures.inner_text().split()) == "Failures 2 cost 2 min 28 s (33.0%)"
    assert titles(page) == USUAL_CHARTS
    assert chart(page, "Loss").locator(f"use[style*='{RED}']").count() == 9
    assert page.locator(".interruptions .prose b").all_inner_texts() == ["Rolled back", "Node lost"]
    for width in 1280, 800, 360:
        page.set_viewport_size({"width": width, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        box = failures.bounding_box()
        assert box["y"] + box["height"] < 800
        (timeline,) = page.locator(".timeline:visible").all()
        labels = timeline.locator("text")
        lanes = {"Nodes", "Layout", "Failures", "Rollbacks", "Checkpoints"}
        assert lanes <= set(labels.all_text_contents())
        assert labels.first.bounding_box()["height"] >= 10


def test_a_spike_of_one_step_is_drawn_where_it_was_and_the_page_stays_small(show, tmp_path):
    script = started(tmp_path / "long", steps=20_000).train(14_999).train(1, grad_norm=10.0)
    page = show(script.train(5000))
    points = chart(page, "Gradient norm").locator(f"path[style*='{BLUE}']").first.get_attribute("d")
    xy = [tuple(map(float, point.split()[1:])) for point in points.strip().split("\n")]
    peak_x, peak_y = min(xy, key=lambda point: point[1])
    assert (peak_x - xy[0][0]) / (xy[-1][0] - xy[0][0]) == pytest.approx(0.75, abs=1e-3)
    assert xy[0][1] - peak_y > 100
    assert "Loss, last 500 steps" in titles(page)
    assert (tmp_path / "report.html").stat().st_size < 250_000


def test_outputs_overlay_in_colours_that_the_legend_names(show, tmp_path):
    dpo = started(tmp_path / "b" / "out", training={"steps": 9, "globalBatchSize": 4})
    dpo.train(5, reward_margin=0.2, reward_accuracy=0.6).train(1, loss=math.inf)
    page = show(eventful(tmp_path / "a" / "out"), dpo, Script(tmp_path / "c" / "out"))
    assert page.locator("#runs .key").all_inner_texts() == ["a/out", "b/out", "c/out"]
    assert page.locator("#runs .pill").last.inner_text() == "Not started"
    assert titles(page) == [*USUAL_CHARTS, "Reward margin", "Reward accuracy"]
    for key, colour in zip(page.locator("#runs .key i").all(), RUN_COLOURS[:2], strict=False):
        assert colour in key.get_attribute("style")
        assert chart(page, "Loss").locator(f"path[style*='{colour}']").count()
    # Their batch sizes differ.
    assert "tokens" in chart(page, "Loss").locator("text").all_text_contents()
    for width in 900, 360:
        page.set_viewport_size({"width": width, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") <= width


def test_html_in_a_name_or_a_message_stays_text(show, tmp_path):
    message = f"</td></table></style>{HTML}"
    script = started(tmp_path / HTML).train(5)
    script.warn(f"RankFailed: rank 0 on <b>: {message}", suspect="<b>")
    script.warn(f"Straggler: {message}").say(f"Failed (TrainingFailed): {message}")
    for others in [], [Script(tmp_path / "other")]:
        page = show(script, *others)
        assert page.locator("img, script").count() == 0
        assert page.title().startswith(f"{HTML}: Failed")
        assert HTML in page.locator("h1").all_inner_texts()
        assert str(Path(script.output)) in page.locator("footer").inner_text()
        assert page.locator(".machines b").inner_text() == "<b>"
        for place in ".verdict", ".interruptions", ".warnings":
            assert message in page.locator(place).first.inner_text()

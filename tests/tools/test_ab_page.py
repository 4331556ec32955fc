"""report.html, in a real browser."""

import copy
import json
import shutil

import pytest

from vllm_mpk.ab.page import render
from vllm_mpk.ab.report import upgraded

MARKUP = "<img src=x.png><script>document.title='run'</script> {{ 7 * 7 }} &amp;"
OFFLINE = "--disable-background-networking --disable-component-update --disable-sync --disable-quic"
# Reports that users have kept must go on rendering, so this changes only with a new format.
FORMAT_1 = """{
"format": 1, "version": "0.1.0", "created": "2026-01-01T00:00:00+00:00", "stopped": null,
"arms": [
  {"name": "stock", "url": "http://127.0.0.1:8000", "model": "MARKUP", "has_plugin": true,
   "enabled": false, "backend": "cuda", "device": "H100"},
  {"name": "megakernel", "url": "http://127.0.0.1:8000", "model": "MARKUP", "has_plugin": true,
   "enabled": true, "backend": "cuda", "device": "H100"}],
"plan": {"concurrency": [1], "rounds": 2, "waves": 3, "prompts": "mine.jsonl", "input_len": null,
  "output_len": 128, "band": 0.01},
"levels": [{
  "concurrency": 1,
  "speedup": {"ratio": 1.25, "low": 1.24, "high": 1.26, "verdict": "faster"},
  "arms": [
    {"completed": 6, "failed": 0, "input_tokens": 60, "output_tokens": 768,
     "request_throughput": 1.2, "output_throughput": 157.0,
     "ttft_ms": {"mean": 20.1, "median": 20.0, "p99": 21.0},
     "tpot_ms": {"mean": 6.26, "median": 6.25, "p99": 6.3},
     "itl_ms": {"mean": 6.26, "median": 6.24, "p99": 7.0},
     "e2el_ms": {"mean": 815.0, "median": 814.0, "p99": 820.0},
     "counters": {"megakernel_tokens": 0, "megakernel_share": 0.0, "fallbacks": {"disabled": 762}}},
    {"completed": 5, "failed": 1, "input_tokens": 50, "output_tokens": 640,
     "request_throughput": 1.5, "output_throughput": 195.0,
     "ttft_ms": {"mean": 20.1, "median": 20.0, "p99": 21.0},
     "tpot_ms": {"mean": 5.01, "median": 5.0, "p99": 5.1},
     "itl_ms": null,
     "e2el_ms": {"mean": 656.0, "median": 655.0, "p99": 660.0},
     "counters": {"megakernel_tokens": 628, "megakernel_share": 0.989, "fallbacks": {"trial": 7}}}],
  "agreement": {"compared": 5, "identical": 4,
    "samples": [{"prompt": "MARKUP", "shared": "MARKUP", "endings": ["MARKUP", ""]}]},
  "rounds": [
    {"first": 0, "tpot_ms": [6.25, 5.0], "speedup": 1.25, "switch_flipped": false,
     "foreign_tokens": 0},
    {"first": 1, "tpot_ms": [6.25, 5.0], "speedup": 1.25, "switch_flipped": false,
     "foreign_tokens": 0}]}],
"failures": [{"arm": "megakernel", "concurrency": 1, "stage": "round", "error": "MARKUP",
  "place": "line 7", "count": 1}],
"problems": ["Failed requests: 1."], "notes": ["MARKUP"],
"gate": {"min_speedup": 1.1, "passed": false, "misses": ["the run had problems"]}
}"""


@pytest.fixture
def report():
    return json.loads(FORMAT_1.replace("MARKUP", MARKUP))


def test_format_1_renders_and_another_is_refused(report):
    html = render(report)
    for text in (
        "1.240 to 1.260",
        "6.25/6.30",
        "98.9%",
        "4 of 5",
        "814/820",
        "7 trial",
        "At concurrency 1,",
    ):
        assert text in html
    with pytest.raises(ValueError, match="formats 1 to 2, not 3"):
        render({**report, "format": 3})


def test_format_1_is_upgraded_without_loss(report):
    stored = copy.deepcopy(report)
    new = upgraded(report)
    assert report == stored and upgraded(new) == new and new["format"] == 2
    assert new["plan"].items() > {**stored["plan"], "axis": "concurrency"}.items()
    assert {**new, "format": 1, "plan": stored["plan"]} == stored


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")
def test_a_browser_shows_plots_keeps_text_as_text_and_fetches_nothing(report, tmp_path):
    (path := tmp_path / "report.html").write_text(render(report), encoding="utf-8")
    from playwright.sync_api import sync_playwright  # The GPU tier collects this file without it.

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=OFFLINE.split()
        )
        page = browser.new_page(viewport={"width": 1100, "height": 900})
        requests, complaints = [], []
        page.on("request", lambda request: requests.append(request.url))
        page.on("console", lambda message: complaints.append(message.text))
        page.goto(path.as_uri())
        assert page.inner_text("h1").startswith("The megakernel is 1.25")
        assert page.eval_on_selector_all("img", "all => all.map(i => i.naturalWidth > 0)") == [True]
        assert page.locator("script").count() == 0
        assert page.inner_text("#samples").count(MARKUP) == 4
        assert f"line 7: {MARKUP}" in page.inner_text("main")
        assert page.evaluate("document.documentElement.scrollWidth") <= 1100
        assert (requests, complaints) == ([path.as_uri()], [])

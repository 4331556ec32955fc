"""The alert rules and the dashboard's queries, in Prometheus's own evaluator."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(not shutil.which("promtool"), reason="needs promtool on PATH")
DOCS = Path(__file__).parents[2] / "docs"
TARGET = 'job="vllm",instance="a"'
ENGINE = f'{TARGET},model_name="m",engine="0"'
HEALTHY = {  # Each series has a sample a minute, for 70 minutes.
    f"up{{{TARGET}}}": "1x70",
    f"vllm:mpk_enabled{{{ENGINE}}}": "1x70",
    f"vllm:mpk_declined{{{ENGINE}}}": "0x70",
    f"vllm:mpk_tokens_total{{{ENGINE}}}": "0+600x70",
    f'vllm:mpk_fallbacks_total{{{ENGINE},reason="mixed"}}': "0+400x70",
    f'vllm:mpk_fallbacks_total{{{ENGINE},reason="lora"}}': "0x70",
    f'vllm:mpk_fallbacks_total{{{ENGINE},reason="disabled"}}': "0x70",
}
UP, ENABLED, DECLINED, TOKENS, MIXED, LORA, DISABLED = HEALTHY
IDLE = {TOKENS: "0x70", MIXED: "0x70"}


def promtool(*arguments):
    done = subprocess.run(["promtool", *arguments], capture_output=True, text=True, timeout=60)
    assert done.returncode == 0, done.stdout + done.stderr


def evaluate(folder, series, query, samples):
    """Asserts that the query gives these samples after 65 minutes. JSON is YAML too."""
    test = {
        "interval": "1m",
        "input_series": [{"series": name, "values": values} for name, values in series.items()],
        "promql_expr_test": [{"expr": query, "eval_time": "65m", "exp_samples": samples}],
    }
    content = {"rule_files": [str(DOCS / "alerts.yml")], "tests": [test]}
    (path := folder / "test.yml").write_text(json.dumps(content))
    promtool("test", "rules", path)


def dashboard_queries():
    for panel in json.loads((DOCS / "grafana.json").read_text())["panels"]:
        for target in panel["targets"]:
            query = target["expr"].replace("$model", ".*").replace("$__rate_interval", "5m")
            yield panel["title"], query


def test_the_rules_and_the_dashboards_queries_are_valid(tmp_path):
    rules = [{"record": f"q{i}", "expr": x} for i, (_, x) in enumerate(dashboard_queries())]
    (path := tmp_path / "x.yml").write_text(json.dumps({"groups": [{"name": "x", "rules": rules}]}))
    promtool("check", "rules", DOCS / "alerts.yml", path)


@pytest.mark.parametrize(
    ("changes", "alert"),
    [
        ({}, None),
        (IDLE, None),
        ({**IDLE, ENABLED: "0x70", DECLINED: "1x70"}, "MpkDeclined"),
        ({**IDLE, ENABLED: "0x70", DISABLED: "0+600x70"}, "MpkSwitchedOff"),
        ({ENABLED: "1x30 0x40"}, None),
        ({LORA: "0+400x70"}, "MpkMostlyOnStock"),  # Neither reason outweighs the megakernel alone.
        ({ENABLED: "1x50 stale"}, "MpkEngineSilent"),
        ({ENABLED: "1x50 stale", UP: "1x50 0x20"}, None),
    ],
)
def test_each_state_fires_its_own_alert_alone(tmp_path, changes, alert):
    samples = [{"labels": f'{{alertname="{alert}"}}', "value": 1}] if alert else []
    evaluate(
        tmp_path, HEALTHY | changes, 'sum by (alertname) (ALERTS{alertstate="firing"})', samples
    )


def test_the_dashboard_gives_each_paths_share_of_an_engines_time(tmp_path):
    series = {
        f'vllm:mpk_step_seconds_sum{{model_name="m",engine="{engine}",path="{path}"}}': values
        for engine in (0, 1)
        for path, values in {"megakernel": "0+30x70", "prefill": "0+15x70"}.items()
    }
    shares = [
        {"labels": '{path="megakernel"}', "value": 0.5},
        {"labels": '{path="prefill"}', "value": 0.25},
    ]
    evaluate(tmp_path, series, dict(dashboard_queries())["An engine's time, by path"], shares)

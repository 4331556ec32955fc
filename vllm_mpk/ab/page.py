"""Renders a report as one HTML file that needs nothing else."""

from base64 import b64encode

import jinja2

from vllm_mpk.ab import summary
from vllm_mpk.ab.findings import Report
from vllm_mpk.ab.plots import plots
from vllm_mpk.ab.report import FORMAT


def render(report: Report) -> str:
    """Takes a loaded report.json."""
    if report.get("format") != FORMAT:
        raise ValueError(f"this version reads report format {FORMAT}, not {report.get('format')}")
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("vllm_mpk.ab", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    svg = b64encode(plots(report)).decode()
    return environment.get_template("report.html").render(report=report, summary=summary, svg=svg)

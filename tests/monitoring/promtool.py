"""Has `promtool` evaluate the example rules, and any query, on a worker's scrapes."""

import json
import shutil
import subprocess
import tempfile

import aiohttp
import pytest
from prometheus_client.parser import text_string_to_metric_families

from support import ROOT

EXAMPLES = ROOT / "examples/monitoring"
FIRED = '0 * count by (alertname) (count_over_time(ALERTS{alertstate="firing"}[1d]))'


def require():
    if not shutil.which("promtool"):
        pytest.fail("promtool is missing: apt-get install prometheus", pytrace=False)


async def scrape(port):
    """Each of our series, as Prometheus would write it, with its value."""
    async with aiohttp.request("GET", f"http://127.0.0.1:{port}/metrics") as response:
        families = text_string_to_metric_families(await response.text())
    samples = (sample for family in families for sample in family.samples)
    return {
        series(sample.name, **sample.labels): sample.value
        for sample in samples
        if sample.name.startswith("lk_hardened_") and not sample.name.endswith("_created")
    }


def series(name, /, **labels):
    pairs = sorted({"job": "agents", "instance": "worker", **labels}.items())
    return name + "{" + ",".join(f'{label}="{value}"' for label, value in pairs) + "}"


def assert_fired(minutes, alerts):
    """`minutes` has a scrape for each minute, which is empty if the worker did not answer."""
    fired = [{"labels": f'{{alertname="{name}"}}', "value": 0} for name in alerts]
    assert_results(minutes, {FIRED: fired})


def assert_results(minutes, expected):
    """Each query gives these samples at the last minute."""
    inputs = [
        {"series": name, "values": " ".join(values_of(name, minutes))}
        for name in set().union(*minutes)
    ]
    queries = [
        {"expr": query, "eval_time": f"{len(minutes) - 1}m", "exp_samples": samples}
        for query, samples in expected.items()
    ]
    test = {"interval": "1m", "input_series": inputs, "promql_expr_test": queries}
    with tempfile.NamedTemporaryFile("w", suffix=".yml") as file:
        json.dump({"rule_files": [str(EXAMPLES / "alerts.yml")], "tests": [test]}, file)
        file.flush()
        command = ["promtool", "test", "rules", file.name]
        result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def values_of(name, minutes):
    for previous, scraped in zip([{}, *minutes], minutes, strict=False):
        yield str(scraped.get(name, "stale" if name in previous else "_"))

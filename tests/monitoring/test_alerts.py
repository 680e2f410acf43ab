"""The example alerts and dashboard, on the series that a real worker serves."""

import asyncio
import json
import re
from pathlib import Path

import pytest
from aiohttp.test_utils import unused_port

from monitoring import promtool
from monitoring.promtool import EXAMPLES, assert_fired, scrape, series
from worker.cloud import Cloud, until
from worker.test_metrics import collector, run_job

pytestmark = pytest.mark.real_time

PROGRAM = Path(__file__).with_name("program.py")
# What goes wrong in each of one worker's calls, in order.
CALLS = {
    "healthy": [],
    "provider down": ["provider down"],
    "down from its first use": ["provider down", "new provider"],
    "stall": ["stall"],
    "error": ["no voice"],
    "crash": ["crash"],
    "killed": ["killed"],
    "stuck tool": ["stuck tool"],
    "race and restart": ["slow provider", "restart"],
}


@pytest.fixture(scope="module")
def scrapes(tmp_path_factory):
    """For each call, the scrapes from before and after it."""
    promtool.require()
    folder, port = tmp_path_factory.mktemp("worker"), unused_port()
    options = {"prometheus_port": port, "prometheus_multiproc_dir": str(folder / "prometheus")}

    async def hold_calls():
        scrapes = {}
        async with Cloud(folder).serving({}, PROGRAM, executor="process", **options) as cloud:
            for number, (name, troubles) in enumerate(CALLS.items()):
                before = await scrape(port)
                await run_job(cloud, f"AJ_{number}", troubles)
                scrapes[name] = before, await scrape(port)
        assert "internal error" not in cloud.log
        return scrapes

    return asyncio.run(hold_calls())


def once(before, after):
    return [before] * 35 + [after] * 35


def repeated(before, after, times):
    """The scrapes of a worker that holds the same call so many times a minute."""
    gains = {name: value - before.get(name, 0) for name, value in after.items()}
    return [before] * 5 + [
        {name: before.get(name, 0) + gain * times * minute for name, gain in gains.items()}
        for minute in range(1, 36)
    ]


@pytest.mark.parametrize(
    ("call", "alerts"),
    [
        ("healthy", []),
        ("provider down", ["ProviderIsDown"]),
        ("down from its first use", ["ProviderIsDown"]),
        ("stall", ["CallsStall"]),
        ("stuck tool", ["ToolCancelledAfterHangUp"]),
        ("race and restart", []),
    ],
)
def test_the_first_such_call_fires_its_alert_and_no_other(scrapes, call, alerts):
    assert_fired(once(*scrapes[call]), alerts)


@pytest.mark.parametrize(
    ("call", "alerts"),
    [
        ("healthy", []),
        ("provider down", ["ProviderIsDown"]),
        ("error", ["CallsAreFailing"]),
        ("crash", ["CallsAreFailing"]),
        ("killed", ["CallsAreFailing"]),
        ("stall", ["CallsStall", "CallersWaitInSilence"]),
        ("stuck tool", ["ToolCancelledAfterHangUp", "ClosesAreDegraded"]),
        ("race and restart", ["RacesAreCostingMoney", "TasksKeepRestarting"]),
    ],
)
def test_every_call_goes_the_same_way(scrapes, call, alerts):
    assert_fired(repeated(*scrapes[call], times=2), alerts)


@pytest.mark.parametrize("cause", ["error", "crash", "killed"])
def test_a_failed_call_is_counted_once_with_its_cause(scrapes, cause):
    before, after = scrapes[cause]
    calls = (name for name in after if name.startswith("lk_hardened_calls"))
    assert {name: gain for name in calls if (gain := after[name] - before[name])} == {
        series("lk_hardened_calls_total"): 1,
        series("lk_hardened_calls_failed_total", cause=cause): 1,
    }


def test_one_failure_among_many_calls_fires_nothing(scrapes):
    minutes = repeated(*scrapes["healthy"], times=10)
    before, after = scrapes["error"]
    for scraped in minutes[20:]:
        scraped |= {name: scraped[name] + after[name] - before[name] for name in scraped}
    assert_fired(minutes, [])


def test_old_trouble_fires_nothing_when_scraping_begins_or_resumes(scrapes):
    _, troubled = scrapes["race and restart"]
    assert_fired([{}] * 10 + [troubled] * 15 + [{}] * 12 + [troubled] * 15, [])


def test_a_worker_that_restarts_fires_nothing(scrapes):
    fresh, healthy = scrapes["healthy"]
    _, troubled = scrapes["race and restart"]
    assert_fired([troubled] * 35 + [{}, fresh] + [healthy] * 15, [])


def test_an_outage_in_a_workers_first_minute_is_seen(scrapes):
    fresh, _ = scrapes["healthy"]
    _, after = scrapes["provider down"]
    assert_fired([fresh] + [after] * 15, ["ProviderIsDown"])


def test_only_a_providers_series_appear_after_the_start(scrapes):
    fresh, _ = scrapes["healthy"]
    _, last = scrapes["race and restart"]
    assert set(fresh.values()) == {0}
    assert [name for name in last.keys() - fresh.keys() if "provider=" not in name] == []
    assert last[series("lk_hardened_calls_total")] == len(CALLS)
    assert (
        last[series("lk_hardened_failovers_total", kind="llm", provider="backup", position=1)] == 0
    )


@pytest.mark.parametrize("directory", [True, False])
async def test_a_worker_with_threads_starts_at_zero_too(scrapes, tmp_path, directory):
    port = unused_port()
    options = {"prometheus_multiproc_dir": str(tmp_path / "prometheus")} if directory else {}
    async with (
        collector() as (address, received),
        Cloud(tmp_path).serving(
            {}, PROGRAM, executor="thread", prometheus_port=port, collector=f"{address}/", **options
        ),
    ):
        assert await scrape(port) == scrapes["healthy"][0]
        counters = {"calls", "calls.failed", "stalls", "work.cancelled", "loop.restarts"}
        assert await until(lambda: counters <= received["/"], 30)
        assert "dead_air" not in received["/"]  # a 0 there would be a measurement


def test_each_of_the_dashboards_queries_gives_data(scrapes):
    panels = json.loads((EXAMPLES / "dashboard.json").read_text())["panels"]
    queries = [target["expr"] for panel in panels for target in panel["targets"]]
    variables = {"$__rate_interval": "15m", "$job": "agents"}
    has_data = {}
    for query in queries:
        query = re.sub(r"\$\w+", lambda name: variables[name[0]], query)
        has_data[f"count(({query}) >= 0) > bool 0"] = [{"labels": "{}", "value": 1}]
    assert len(has_data) >= len(panels) > 0
    promtool.assert_results([scraped for pair in scrapes.values() for scraped in pair], has_data)

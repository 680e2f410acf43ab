"""Measures the cost of the fixes beside stock, as ratios in one run. Exits 1 on a missed target.

Usage: run.py [GROUP ...], where a group is one of the names in GROUPS or PLUGIN_GROUPS.
`plugins` stands for all of the latter, which need the environment of `make bench-plugins`.
"""

import contextlib
import json
import math
import os
import platform
import statistics
import subprocess
import sys
import tempfile
import time
import venv
from importlib.metadata import version
from pathlib import Path

HERE = Path(__file__).parent
missed = []


def row(name, figures, value=None, limit=None, unit="x"):
    verdict = "" if value is None else f"{value:.3f}{unit}"
    if limit is not None:
        verdict += f" (target {limit:g}{unit}{', MISSED' if value > limit else ''})"
        missed.extend([name] * (value > limit))
    print(f"{name:36}{figures:46}{verdict}", flush=True)


@contextlib.contextmanager
def workers(module):
    """A stock and a fixed process that stay up, so that their samples can alternate."""

    settings = {"PYTHONHASHSEED": "0", "PYTHONPATH": str(HERE.parent / "tests")}
    settings |= {"LIVEKIT_HARDENED_HEDGE_DELAY": "", "no_proxy": "127.0.0.1"}

    def start(disable):
        return subprocess.Popen(
            [sys.executable, HERE / "sampler.py", module],
            env=os.environ | {"LIVEKIT_HARDENED_DISABLE": disable, **settings},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    with start("all") as stock, start("") as ours:
        yield stock, ours


def ask(worker, measure):
    print(measure, file=worker.stdin, flush=True)
    return json.loads(worker.stdout.readline())


def ask_both(pair, measure):
    """At the same time, for a measure that is long or mostly waits."""
    for worker in pair:
        print(measure, file=worker.stdin, flush=True)
    return [json.loads(worker.stdout.readline()) for worker in pair]


def share_a_core(pair):
    """A virtual machine's cores can differ in speed by half, for many seconds at a time."""
    if sys.platform == "linux":
        for worker in pair:
            os.sched_setaffinity(worker.pid, [min(os.sched_getaffinity(0))])


def sample(pair, measure, rounds):
    return [[ask(worker, measure) for worker in pair] for _ in range(rounds + 1)][1:]


def typical(samples):
    """The pair with the median ratio: neighbours in time see the same machine load."""
    return sorted(samples, key=lambda pair: pair[1] / pair[0])[len(samples) // 2]


def compare(pair, measure, rounds):
    return typical(sample(pair, measure, rounds))


def in_ms(stock, ours):
    return f"stock {stock * 1e3:.3f} ms, fixed {ours * 1e3:.3f} ms"


def emit():
    with workers("events") as pair:
        stock, ours = compare(pair, "emit_over_pyee", 9)
    row("emit to 3 methods, over pyee", f"stock {stock:.1f}x", ours, 0.7)


def start_up():
    # Two bare environments, of which one has our start-up files and nothing else.
    with tempfile.TemporaryDirectory() as folder:
        pythons = []
        for name in ("stock", "fixed"):
            venv.create(Path(folder, name), symlinks=True)
            pythons.append(Path(folder, name, "bin/python"))
        [site] = Path(folder, "fixed").glob("lib/*/site-packages")
        for name in ("livekit_hardened.pth", "_livekit_hardened_hook.py"):
            (site / name).write_bytes((HERE.parent / "livekit-agents" / name).read_bytes())
        subprocess.run([pythons[1], "-m", "compileall", "-q", site], check=True)

        def seconds(python):
            began = time.perf_counter()
            subprocess.run([python, "-c", "pass"], check=True)
            return time.perf_counter() - began

        samples = [[seconds(python) for python in pythons] for _ in range(200)]
    stock, ours = (statistics.median(side) for side in zip(*samples, strict=True))
    row("start-up without livekit", in_ms(stock, ours), ours / stock, 1.1)


def importing():
    # The fixes are applied after upstream has loaded, so one process can time both parts.
    program = """
import sys, time
sys.meta_path[:] = [f for f in sys.meta_path if type(f).__module__ != "_livekit_hardened_hook"]
began = time.perf_counter()
import livekit.agents
stock = time.perf_counter() - began
import livekit_hardened
livekit_hardened.install()
print(stock, time.perf_counter() - began)
"""
    source = HERE.parent / "livekit-agents"
    subprocess.run([sys.executable, "-m", "compileall", "-q", source], check=True)
    runs = [subprocess.check_output([sys.executable, "-c", program]).split() for _ in range(9)]
    stock, ours = typical([tuple(map(float, run)) for run in runs])
    row("import livekit.agents", in_ms(stock, ours), ours / stock, 1.05)


def sessions():
    # Two processes differ by a few percent however often they are sampled, so use several pairs.
    closes, turns = [], []
    for _ in range(7):
        with workers("sessions") as pair:
            closes += sample(pair, "close", 9)
            turns += sample(pair, "turn", 31)
    stock, ours = typical(closes)
    row("healthy close", in_ms(stock, ours), (ours - stock) * 1e3, 1, " ms more")
    stock, ours = typical(turns)
    row("healthy turn, CPU", in_ms(stock, ours), ours / stock, 1.08)
    with workers("sessions") as pair:
        idle = [ask(worker, "idle_wake_ups") for worker in pair]
        row("an idle hour", f"stock {idle[0]} timers, fixed {idle[1]}", idle[1] - idle[0], 0, "")
        late = ask(pair[1], "stuck_together")
        row("200 stuck sessions at once", "past a budget of 1 + 1 s", late, 1, " s")


def failover():
    with workers("failover") as pair:
        for kind in ("tts", "stt", "llm"):
            samples = sample(pair, f"healthy {kind}", 61 if kind == "stt" else 201)
            stock, ours = typical([(stock[0], ours[0]) for stock, ours in samples])
            row(
                f"{kind} adapter, first chunk",
                in_ms(stock, ours),
                (ours - stock) * 1e3,
                1,
                " ms more",
            )
            stock, ours = typical([(stock[1], ours[1]) for stock, ours in samples])
            row(f"{kind} adapter, CPU", in_ms(stock, ours), ours / stock, 1.1)


def crowd():
    for name, measure in [("", "crowd"), (", delay of 1 s", "crowd 1")]:
        with workers("failover") as pair:
            share_a_core(pair)
            stock, ours = typical([ask_both(pair, measure) for _ in range(3)])
        figures = f"CPU: stock {stock:.2f} s, fixed {ours:.2f} s"
        row(f"200 sessions{name}", figures, ours / stock, 1.15)


def show(seconds):
    return "never" if seconds == math.inf else f"{seconds:.2f} s"


def one_provider():
    for module, cases in {
        "dead_air": [
            ("a stuck LLM request", "llm silent", 3.3),
            ("a stuck TTS request", "tts silent", 3.3),
            ("a TTS that drops in mid-reply", "tts drop_in_reply", 3.3),
            ("a TTS that stalls in mid-reply", "tts stall_in_reply", 3.3),
            ("an LLM outage, with a backup", "llm silent adapters", 5.3),
            ("a TTS outage, with a backup", "tts silent adapters", 5.3),
        ],
        "stt_dead_air": [
            ("a frozen STT connection", "", 3.3),
            ("an STT outage, with a backup", "adapters", 5.3),
        ],
    }.items():
        with workers(module) as pair:
            for name, measure, limit in cases:
                (_, stock), (healthy, ours) = ask_both(pair, f"on_inference {measure}")
                figures = f"stock {show(stock)}, fixed {show(ours)}, healthy {show(healthy)}"
                row(name, figures, ours, limit, " s")


def dead_air():
    with workers("dead_air") as pair:
        for plugin, fault, limit, hedged_limit in [
            ("inference_llm", "silent", 4.2, 1.2),
            ("openai_chat", "silent", 5.2, 1.2),
            ("openai_responses", "silent", math.inf, 1.2),  # keeps a conversation, so as on stock
            ("inference_tts", "silent", 4.2, 1.2),
            ("cartesia", "silent", 10.2, 1.2),
            ("elevenlabs", "silent", 10.2, 1.2),
            ("cartesia", "500", None, 0.2),
            ("elevenlabs", "500", None, 0.2),
        ]:
            measure = f"extra_silence {plugin} {fault}"
            stock, ours = ask_both(pair, measure)
            figures = f"stock {show(stock)}, fixed {show(ours)}"
            row(f"{plugin}, {fault}", figures, ours, limit or round(stock + 0.2, 2), " s")
            row("  with a hedge delay of 1 s", "", ask(pair[1], f"{measure} 1"), hedged_limit, " s")
        for plugins in ("openai_chat cartesia", "openai_responses elevenlabs"):
            asked = ask(pair[1], f"requests_to_backups {plugins}")
            row(f"healthy {plugins}", "requests to backups, delay of 1 s", asked, 0, "")


def stt_dead_air():
    with workers("stt_dead_air") as pair:
        stock, ours = ask_both(pair, "extra_silences")
        hedged = ask(pair[1], "extra_silences 1")
    for case, seconds in ours.items():
        row(f"{case} STT", f"stock {show(stock[case])}, fixed {show(seconds)}", seconds, 11, " s")
        row("  with a hedge delay of 1 s", "", hedged[case], 2, " s")


def growth():
    with workers("growth") as (_, ours):
        for name, measure in [
            ("3,000 sessions", "many_sessions"),
            ("3,000 turns", "many_turns"),
            ("3,000 raced turns", "raced_turns"),
            ("3,000 restarted loops", "many_restarts"),
            ("300 forced closes", "forced_closes"),
            ("300 slow closes", "slow_closes"),
        ]:
            grown = ask(ours, measure)
            figures = ", ".join(f"{kind} {change:+}" for kind, change in grown.items())
            row(f"growth over {name}", figures, max(grown.values()), 0, "")


GROUPS = {
    group.__name__: group
    for group in (emit, start_up, importing, sessions, failover, crowd, growth)
}
PLUGIN_GROUPS = {group.__name__: group for group in (one_provider, dead_air, stt_dead_air)}

if __name__ == "__main__":
    known = GROUPS | PLUGIN_GROUPS
    names = [n for a in sys.argv[1:] or GROUPS for n in (PLUGIN_GROUPS if a == "plugins" else [a])]
    if unknown := set(names) - set(known):
        sys.exit(f"unknown group {', '.join(unknown)}; choose from {', '.join(known)}")
    print(
        f"livekit-agents {version('livekit-agents')}, Python {platform.python_version()}, "
        f"{platform.machine()}, {os.cpu_count()} cores"
    )
    for name in names:
        known[name]()
    sys.exit(f"missed: {', '.join(missed)}" if missed else 0)

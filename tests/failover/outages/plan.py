"""What a seed decides: the providers, their outages, the settings and the caller's temper."""

import dataclasses
import math
import random

TIMEOUTS = {"stt": 10.0, "llm": 5.0, "tts": 10.0}  # upstream's defaults
BEFORE_OUTPUT = ("refuses", "rejects", "times_out", "stalls")
IN_MID_OUTPUT = ("dies", "trails_off")
FAULTS = BEFORE_OUTPUT + IN_MID_OUTPUT


@dataclasses.dataclass(frozen=True)
class Outage:
    fault: str
    start: float
    end: float = math.inf
    after: int = 1
    """How many words it gives first, for a fault in mid-output."""
    resumes: bool = False
    """What has stalled carries on when the outage ends. Otherwise only new requests work."""


@dataclasses.dataclass
class Provider:
    kind: str
    name: str
    latency: float = 0.3
    streaming: bool = True
    timestamps: bool = False
    interims: bool = False
    outages: list[Outage] = dataclasses.field(default_factory=list)

    def outages_between(self, start, end):
        return [outage for outage in self.outages if outage.start <= end and start < outage.end]


@dataclasses.dataclass
class Plan:
    seed: int
    providers: list[Provider]
    hedge_delay: float | None = None
    patience: float = 6.0
    """The silence after which the caller says "hello"."""
    preemptive: bool = True
    seconds: float = 90.0
    hangs_up_abruptly: bool = False
    """Otherwise the caller stays for the last answer."""

    def of_kind(self, kind):
        return [provider for provider in self.providers if provider.kind == kind]

    def could_answer(self, start, end):
        """Whether one provider of each kind is healthy for all of that time."""
        healthy = {p.kind for p in self.providers if not p.outages_between(start, end)}
        return healthy == set(TIMEOUTS)


def plan_for(seed):
    rng = random.Random(seed)
    seconds = rng.uniform(40, 120)
    providers = []
    for kind in TIMEOUTS:
        group = [_provider(rng, kind, f"{kind}{n}") for n in range(rng.choice([2, 2, 3]))]
        _add_outages(rng, group, seconds)
        providers += group
    return Plan(
        seed,
        providers,
        hedge_delay=rng.choice([None, None, 1.0, 1.0, 2.5]),
        patience=rng.choice([4, 5, 6, 8, 10, 25]),
        preemptive=rng.random() < 0.6,
        seconds=seconds,
        hangs_up_abruptly=rng.random() < 0.3,
    )


def _provider(rng, kind, name):
    return Provider(
        kind,
        name,
        latency=rng.choice([0.2, 0.4, 1.2] if kind == "llm" else [0.1, 0.3, 0.7]),
        streaming=kind == "llm" or rng.random() < 0.75,
        timestamps=kind == "stt" and rng.random() < 0.5,
        interims=kind == "stt" and rng.random() < 0.5,
    )


def _add_outages(rng, group, seconds):
    """Usually a backup is spared. Otherwise all may be down at once, until one comes back."""
    survivor = rng.choice(group[1:] if rng.random() < 0.8 else group)
    is_spared = rng.random() < 0.6
    for provider in group:
        if provider is survivor and is_spared:
            continue
        start = 0.0 if rng.random() < 0.15 else rng.uniform(0, seconds * 0.7)
        for _ in range(rng.choice([0, 1, 1, 1, 2, 3])):
            for_good = provider is not survivor and rng.random() < 0.35
            end = math.inf if for_good else start + rng.choice([2, 8, 20, 45])
            outage = Outage(rng.choice(FAULTS), start, end, rng.randint(1, 6), rng.random() < 0.4)
            provider.outages.append(outage)
            if (start := end + rng.uniform(1, 30)) > seconds:
                break

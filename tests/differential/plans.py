"""What one call is made of, and a seeded generator of calls."""

import random
from dataclasses import dataclass, field, fields

CARD = "4111 1111 1111 1111"
SECRET = "postgres://admin:hunter2@db"

# What the caller can ask for. The model calls the tool of that name.
WORK = ["book", "book", "announce", "note", "research", "upload", "goodbye"]
HANDOFFS = ["transfer", "switch"]
TASKS = ["ask", "pay", "detour"]
SMALL_TALK = ["hello", "story", "never mind", f"card {CARD}", "yes please", "pin", "withdraw"]

AGENTS = ["plain", "plain", "plain", "turn mask", "stt mask", "gated"]
FAULTS = ["two tools share a name", "prewarm raises"]


@dataclass(frozen=True)
class Plan:
    """Plain data, so that another process can hold the call. Each default is the simplest case."""

    providers: str = "differential.providers:pipeline"
    """Names a function that takes the `Call`, and returns arguments for `AgentSession`."""
    extra: dict = field(default_factory=dict)
    """For that function."""
    preemptive: bool = False
    text_only: bool = False

    first_agent: str = "plain"
    next_agent: str = "plain"
    broken: dict = field(default_factory=dict)
    """Why "first", "next" or "task" cannot start. A backup session replaces a failed first one."""
    toolsets: list = field(default_factory=list)
    """Any of "own" (one for each agent), "shared" (one for all) and "session"."""
    cleans_up_nodes: bool = False
    ignored_events: list = field(default_factory=list)
    """The application handles all others. Some fixes stand down for a handler."""

    moves: list = field(default_factory=list)
    """Each is [seconds to wait first, a method of `Caller`, its argument]."""
    seconds: dict = field(default_factory=dict)
    """How long each piece of the application's work takes, by its name."""
    waits_on: str = "a timer"
    """What that work waits on: also "a task" of its own, or "a model"."""
    latency: dict = field(default_factory=dict)
    """Seconds at each of the providers' points."""
    report_lag: float = 0.0
    """Seconds from the end of a speech's audio to the speaker's report of it."""

    ending: str = "aclose"
    ends_during: str = ""
    """The ending is timed from when this work first begins, or else from the last move."""
    ends_after: float = 30.0

    in_job: bool = False
    deletes_room: bool = False
    takes_notes: bool = False
    """A second, text-only session is kept for `on_session_end` to ask."""
    room_lasts: float = 20.0
    """Seconds from the caller's leaving to the room's end."""

    def __repr__(self):
        changed = [f.name for f in fields(self) if getattr(self, f.name) != getattr(Plan(), f.name)]
        return f"Plan({', '.join(f'{name}={getattr(self, name)!r}' for name in changed)})"


class Dice(random.Random):
    def chance(self, probability):
        return self.random() < probability

    def seconds(self, *ranges):
        """Whole milliseconds, as in the ledger, but seldom round: timers that tie have no order."""
        return round(self.uniform(*self.choice(ranges)) + 0.001, 3)


def generate(seed):
    dice = Dice(seed)
    in_job = dice.chance(0.4)
    agents = {"first_agent": dice.choice(AGENTS), "next_agent": dice.choice(AGENTS)}
    toolsets = [kind for kind in ("own", "shared", "session") if dice.chance(0.4)]
    moves = _moves(dice, gated=agents["first_agent"] == "gated")
    odds = {"first": 0.08, "next": 0.15, "task": 0.2}
    broken = {who: dice.choice(FAULTS) for who in odds if dice.chance(odds[who])}

    likely, latency = _likely_work(moves, toolsets, in_job), _latency(dice)
    # Time spent on what only the fixes do would move all the rest of the call.
    if "first" in broken:  # they release what a failed start() has opened
        likely = [name for name in likely if not name.startswith("aclose")]
        latency.pop("realtime.close", None)
    if "tool detour" in likely:  # they reconnect this toolset, as in any other handoff
        likely = [name for name in likely if not name.endswith("shared")]

    seconds = {name: dice.seconds((0, 0.1), (0, 1.5)) for name in likely if dice.chance(0.4)}
    slow = dice.sample(likely, dice.choice([0, 1, 1, 1, 2]))
    if asked := [name for name in likely if name.startswith("tool ") and dice.chance(0.6)]:
        slow.append(asked[-1])
    seconds |= {name: dice.seconds((2, 20), (20, 45), (20, 80)) for name in slow}

    endings = ["aclose", "aclose", "drain", "drain", "shutdown"]
    if in_job:
        endings += ["hang up"] * 6 + ["end job"]
    providers = dice.choice(["pipeline"] * 4 + ["adapters", "realtime"])
    return Plan(
        providers=f"differential.providers:{providers}",
        preemptive=dice.chance(0.7),
        text_only=dice.chance(0.1),
        **agents,
        broken=broken,
        toolsets=toolsets,
        cleans_up_nodes=dice.chance(0.2),
        moves=moves,
        seconds=seconds,
        waits_on=dice.choice(["a timer", "a timer", "a task", "a model"]),
        latency=latency,
        ending=dice.choice(endings),
        ends_during=dice.choice(["", dice.choice(likely), *slow]),
        ends_after=dice.seconds((0, 0), (0, 1), (0, 4), (0, 30)),
        in_job=in_job,
        deletes_room=in_job and dice.chance(0.5),
        takes_notes=in_job and dice.chance(0.2),
        room_lasts=dice.seconds((0, 1), (19, 21), (19, 21)) if in_job else 20.0,
    )


def _moves(dice, gated):
    moves = [[dice.seconds((2, 5)), "say", "pin"]] if gated and dice.chance(0.8) else []
    for _ in range(dice.randint(1, 4)):
        pause = dice.seconds((0, 3), (3, 8), (3, 8), (8, 40))
        request = dice.choice(dice.choice([WORK, WORK, HANDOFFS, TASKS, SMALL_TALK]))
        if dice.chance(0.15):
            request = dice.choice(["hand_off", "hand_off", "remind", "remind", "drain"])
            moves.append([pause, request, ""])
        else:
            moves.append([pause, dice.choice(["say", "say", "type"]), request])
        if request in (*HANDOFFS, *TASKS, "hand_off", "drain"):
            # The caller talks on, into the change of agents or just after it.
            for _ in range(dice.randint(1, 2)):
                words = dice.choice([f"card {CARD}", "yes please", "pin", "withdraw"])
                moves.append([dice.seconds((0, 1), (0.5, 3), (2, 6)), "say", words])
    return moves


def _likely_work(moves, toolsets, in_job):
    requests = [argument or move for _, move, argument in moves]
    agents = ["first"]
    agents += ["next"] * any(request in (*HANDOFFS, "hand_off") for request in requests)
    agents += ["task"] * any(request in TASKS for request in requests)
    owners = [kind for kind in toolsets if kind != "own"] + agents * ("own" in toolsets)
    return [
        *(f"tool {name}" for name in requests if name in (*WORK, *HANDOFFS, *TASKS)),
        *(f"{hook} {agent}" for agent in agents for hook in ("on_enter", "on_exit")),
        *(f"{step} {owner}" for owner in owners for step in ("setup", "aclose")),
        *("turn hook", "node clean-up", "upload after close"),
        *(["on_session_end", "shutdown callback 1"] if in_job else []),
    ]


def _latency(dice):
    """Slow, but within every timeout."""
    longest = {"llm.request": 3, "llm.chunk": 0.6, "tts.stream": 1, "stt.close": 1}
    longest |= {"realtime.reply": 3, "realtime.update": 0.5, "realtime.close": 1}
    return {point: dice.seconds((0, most)) for point, most in longest.items() if dice.chance(0.5)}

"""The tests that CI runs for each fix, apart from those that need a room or the plugins."""

CONFIRM = "livekit-agents/livekit_hardened/confirm"
ELSEWHERE = ("room", "server", "plugins")
RACE = [
    f"failover/test_{name}.py"
    for name in ("health", "race*", "reaching_a_backup", "no_provider_fails", "promises")
]
ASKING_AGAIN = [f"failover/test_{name}.py" for name in ("asking_again", "resume", "pace")]
TEARDOWN = ["teardown/test_*.py", "worker/test_promises.py"]
# Under tests/, besides the files named after the fix. The quickest come first.
OTHERS = {
    "event_emitter": ["core/test_events.py"],
    "speech_id": ["core/test_events.py"],
    "tts_failover": [*RACE, *ASKING_AGAIN],
    "llm_hedging": ASKING_AGAIN,
    "tts_hedging": ASKING_AGAIN,
    "tts_resume": ASKING_AGAIN,
    "llm_failover": RACE,
    "stt_failover": ["failover/test_stt_*.py", *RACE],
    "stt_stream_adapter": ["failover/test_stt_adapter_close.py"],
    "realtime_failover": ["failover/test_realtime*.py"],
    "decision_failover": ["failover/test_decisions.py"],
    "realtime_retry": ["midcall/test_realtime_replies.py"],
    "realtime_transcript": ["midcall/test_realtime_replies.py"],
    "user_turn_limit": ["midcall/test_turn_timings.py"],
    "transcription_delay": ["midcall/test_turn_timings.py"],
    "loop_restart": ["midcall/test_loops_*.py"],
    "stall_watch": ["midcall/test_stall_*.py"],
    "teardown": TEARDOWN,
    "job": [f"worker/test_{name}.py" for name in ("promises", "shutdown", "slow_work")],
    "job_telemetry": ["worker/test_shutdown.py"],
    "metrics_export": ["midcall/test_metrics.py", "worker/test_metrics.py"],
    "session": ["midcall/test_stall_*.py", *TEARDOWN],
    "providers": [*RACE, *ASKING_AGAIN, "failover/test_stt_*.py"],
}


def tests_for(owner, root):
    patterns = [f"{CONFIRM}/test_{owner}.py"]
    patterns += [f"tests/{name}" for name in (f"*/test_{owner}*.py", *OTHERS.get(owner, ()))]
    files = [file.relative_to(root) for name in patterns for file in sorted(root.glob(name))]
    return [file for file in dict.fromkeys(files) if file.parent.name not in ELSEWHERE]

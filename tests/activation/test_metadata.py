from importlib.metadata import metadata, requires


def test_every_extra_of_upstream_is_mirrored():
    ours = requires("livekit-agents-hardened")
    extras = metadata("livekit-agents").get_all("Provides-Extra")
    assert len(extras) > 50
    assert [e for e in extras if not any(r.startswith(f"livekit-agents[{e}]") for r in ours)] == []

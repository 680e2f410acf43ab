from importlib.metadata import metadata, requires, version

from livekit_hardened.confirm.readiness import FAULTS_VERSION


def test_every_extra_of_upstream_is_mirrored():
    ours = requires("livekit-agents-hardened")
    extras = metadata("livekit-agents").get_all("Provides-Extra")
    assert len(extras) > 50
    assert [e for e in extras if not any(r.startswith(f"livekit-agents[{e}]") for r in ours)] == []


def test_our_own_extra_is_none_of_upstreams():
    assert "test" not in metadata("livekit-agents").get_all("Provides-Extra")


def test_the_tests_ask_for_the_faults_plugin_of_this_release():
    assert version("livekit-agents-hardened").startswith(f"{FAULTS_VERSION}.")

import pytest

from teardown.parts import script_parts


@pytest.fixture
def scripted_parts(monkeypatch, faults):
    script_parts(monkeypatch, faults)


@pytest.fixture
def drain_given(monkeypatch):
    """The default number, but given, so that no work outlives it."""
    monkeypatch.setenv("LIVEKIT_HARDENED_DRAIN_TIMEOUT", "20")


@pytest.fixture(params=["defaults", "drain given"])
def either_budget(request):
    if request.param == "drain given":
        request.getfixturevalue("drain_given")
    return request.param

import pytest

from teardown.parts import script_parts


@pytest.fixture
def scripted_parts(monkeypatch, faults):
    script_parts(monkeypatch, faults)

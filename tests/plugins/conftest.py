import pytest

pytest.register_assert_rewrite("plugins.call")


@pytest.fixture(autouse=True)
def no_proxy(monkeypatch):
    """The OpenAI client would send even loopback requests to a proxy set in the environment."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")

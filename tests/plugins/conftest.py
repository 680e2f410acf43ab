import pytest

pytest.register_assert_rewrite("plugins.call")


@pytest.fixture(autouse=True)
def only_loopback(monkeypatch):
    """The environment could send even loopback requests to a proxy, and traces to LangSmith."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    for name in ("LANGSMITH_TRACING", "LANGCHAIN_TRACING"):
        monkeypatch.delenv(name, raising=False)
        monkeypatch.delenv(f"{name}_V2", raising=False)

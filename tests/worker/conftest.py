import pytest


@pytest.hookimpl(tryfirst=True)  # before pytest-xdist reads the groups
def pytest_collection_modifyitems(config, items):
    """With `--dist loadgroup`, the tests that read one worker's jobs stay in one process."""
    if not config.pluginmanager.has_plugin("xdist"):
        return
    for item in items:
        if "ended" in item.fixturenames:
            item.add_marker(pytest.mark.xdist_group(item.callspec.params["ended"]))
        elif "jobs" in item.fixturenames:
            item.add_marker(pytest.mark.xdist_group("slow_work"))

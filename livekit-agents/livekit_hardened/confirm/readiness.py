"""What would make the tests' results meaningless, said in one line with its cure."""

from livekit_hardened import status
from livekit_hardened.patching.releases import parse_release
from livekit_hardened.runtime.settings import HardeningError

# The two packages are released together.
FAULTS_VERSION = "0.3"
INSTALL_FAULTS = (
    f"install livekit-plugins-faults {FAULTS_VERSION} or later: pip install its wheel, or "
    "./livekit-plugins/livekit-plugins-faults in a checkout of livekit-agents-hardened"
)


def obstacle():
    """None if the tests can run. Never applies the fixes: a worker would not have them either."""
    try:
        fixes = status()
    except HardeningError as error:
        return str(error)
    except ImportError as error:
        return f"livekit-agents cannot be imported ({error}): pip install livekit-agents"

    if any("start-up hook" in fix.reason for fix in fixes):
        return (
            "the fixes are not applied, because the start-up hook did not run: install with plain "
            "pip, or call livekit_hardened.install() in your application and in its conftest.py"
        )

    try:
        from livekit.plugins.faults import __version__ as version
    except ImportError as error:
        return f"{INSTALL_FAULTS} ({error})"
    if parse_release(version) < parse_release(FAULTS_VERSION):
        return f"{INSTALL_FAULTS} (found {version})"
    return None

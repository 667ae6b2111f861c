"""Where Ray cannot be installed."""

import platform
import sys
import sysconfig


def without_ray() -> str | None:
    """This platform in words, if Ray has no build for it."""
    if sysconfig.get_platform() == "win-arm64":
        return "Windows on Arm"
    if (platform.system(), platform.machine()) == ("Darwin", "x86_64") and sys.version_info >= (3, 14):
        return "an Intel Mac with Python 3.14 or later"
    return None

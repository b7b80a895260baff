"""What the fixes for plug-in devices share."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ..patching import NotNeeded

if TYPE_CHECKING:
    from ..backends import Generic

DEVICES = "OpenCL, Vulkan and other plug-ins"


def imported_plugin() -> Generic:
    """Also when another GPU is the one in use: a plug-in changes what torch answers by being imported."""
    from .. import backends

    if (plugin := backends.plugin()) is None:
        raise NotNeeded("no device plug-in that upstream does not know is imported")
    return plugin

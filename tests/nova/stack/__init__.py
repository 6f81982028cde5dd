"""Runs unmodified Nova and Placement on private servers, as a whole cloud (`cloud`) or a seeded fleet (`seeded`).

Every process must import this package before `nova`.
"""

import os
import sys
from importlib import metadata

from oslo_utils import netutils

if "nova.conf" in sys.modules:
    raise ImportError("import `stack` before `nova`")

# On import, nova.conf finds the default of my_ip by connecting a UDP socket to an address outside this machine.
netutils.get_my_ipv4 = lambda: "127.0.0.1"

INSTALLED_RELEASE = int(metadata.version("nova").partition(".")[0])

# Older releases choose for themselves, and most of their services can run only on eventlet.
if INSTALLED_RELEASE >= 34:
    # Nova can choose native threads only while no library has imported eventlet.
    os.environ["OS_NOVA_DISABLE_EVENTLET_PATCHING"] = "true"

    from nova import monkey_patch

    monkey_patch.patch(backend="threading")

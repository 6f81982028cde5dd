"""Unmodified Nova and Placement on the private servers: a whole cloud (`cloud`), or a seeded fleet (`seeded`).

Import this package before `nova`, in every process.
"""

import os
import sys

from oslo_utils import netutils

if "nova.conf" in sys.modules:
    raise ImportError("import `stack` before `nova`")

# On import, nova.conf finds the default of my_ip by connecting a UDP socket to an address outside this machine.
netutils.get_my_ipv4 = lambda: "127.0.0.1"

# Nova can choose native threads only while no library has imported eventlet.
os.environ["OS_NOVA_DISABLE_EVENTLET_PATCHING"] = "true"

from nova import monkey_patch  # noqa: E402

monkey_patch.patch(backend="threading")

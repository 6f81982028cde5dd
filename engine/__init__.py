"""Deciding which hosts. Pure: no RPC, SQL, global configuration or clock.

What `__all__` lists is the public API for plugins, and is kept in every later version; the submodules are not.
"""

from shardsched.engine.columns import Mask, Vector
from shardsched.engine.plugins import Filter, Weigher
from shardsched.engine.table import HostTable

__all__ = ["Filter", "HostTable", "Mask", "Vector", "Weigher"]

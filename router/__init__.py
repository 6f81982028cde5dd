"""The router, which serves the scheduling API and sends each request to a worker of the right shard.

The names in `__all__` are the stable public API for plugins. The submodules are private.
"""

from shardsched.router.routing.matchers import GlobMatcher, Matcher

__all__ = ["GlobMatcher", "Matcher"]

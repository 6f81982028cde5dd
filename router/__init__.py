"""The scheduling API: routes, dispatch and failover.

What `__all__` lists is the public API for plugins, and is kept in every later version; the submodules are not.
"""

from shardsched.router.routing.matchers import GlobMatcher, Matcher

__all__ = ["GlobMatcher", "Matcher"]

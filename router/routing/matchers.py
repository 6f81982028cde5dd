"""Matchers, each of which tests a request against one condition of a route, such as `flavor = gpu.*`.

A route is a configured rule that sends matching requests to certain shards. Built-in matchers use case-sensitive globs.
"""

import fnmatch
import re
from collections.abc import Iterable, Mapping

from shardsched.model.errors import quoted
from shardsched.model.hosts.images import images_of
from shardsched.model.requests.request import Request


class Matcher:
    """Base class of matchers. The name of a matcher's entry point is also its key in a `[route:NAME]` section."""

    def __init__(self, values: tuple[str, ...]) -> None:
        """Store the values that the route lists. A ValueError raised here is reported as a configuration error."""
        self.values = values

    def matches(self, request: Request) -> bool:
        raise NotImplementedError


class GlobMatcher(Matcher):
    """Matches a request if any string that `read` returns matches any of the route's globs."""

    def __init__(self, values: tuple[str, ...]) -> None:
        super().__init__(values)
        self._pattern = _compile(values)

    def read(self, request: Request) -> Iterable[str | None]:
        raise NotImplementedError

    def matches(self, request: Request) -> bool:
        return any(text is not None and self._pattern.match(text) for text in self.read(request))


class PairMatcher(Matcher):
    """Matches a request if any entry of the map that `read` returns matches any of the route's `key=value` globs."""

    def __init__(self, values: tuple[str, ...]) -> None:
        super().__init__(values)
        self._patterns = []
        for pair in values:
            key, separator, value = (part.strip() for part in pair.partition("="))
            if not (key and separator):
                raise ValueError(f"{quoted(pair)} is not key=value; write {key or 'KEY'}=* for any value")
            self._patterns.append((_compile([key]), _compile([value])))

    def read(self, request: Request) -> Mapping[str, str | tuple[str, ...]]:
        raise NotImplementedError

    def matches(self, request: Request) -> bool:
        return any(
            key_pattern.match(key) and any(map(value_pattern.match, (value,) if isinstance(value, str) else value))
            for key, value in self.read(request).items()
            for key_pattern, value_pattern in self._patterns
        )


class FlavorMatcher(GlobMatcher):
    def read(self, request: Request) -> Iterable[str | None]:
        return (request.flavor.name,)


class ProjectMatcher(GlobMatcher):
    def read(self, request: Request) -> Iterable[str | None]:
        return (request.project,)


class ZoneMatcher(GlobMatcher):
    def read(self, request: Request) -> Iterable[str | None]:
        return (request.zone,)


class ImageMatcher(GlobMatcher):
    def read(self, request: Request) -> Iterable[str | None]:
        return (request.image.name, *request.images, *images_of(request))


class TraitsMatcher(GlobMatcher):
    def read(self, request: Request) -> Iterable[str | None]:
        return request.traits.required + request.overrides.provider_traits


class ResourcesMatcher(GlobMatcher):
    def read(self, request: Request) -> Iterable[str | None]:
        resources = request.resources | request.overrides.provider_resources
        return (name for name, amount in resources.items() if amount)


class DevicesMatcher(GlobMatcher):
    def read(self, request: Request) -> Iterable[str | None]:
        return (device.model for device in request.devices)


class ExtraSpecsMatcher(PairMatcher):
    def read(self, request: Request) -> Mapping[str, str]:
        return request.flavor.extra_specs


class ImagePropertiesMatcher(PairMatcher):
    def read(self, request: Request) -> Mapping[str, str]:
        return request.image.properties


class HintsMatcher(PairMatcher):
    def read(self, request: Request) -> Mapping[str, str | tuple[str, ...]]:
        return request.hints


def _compile(globs: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(fnmatch.translate, globs)))

"""Build the routes from `[router] routes` and the `[route:NAME]` sections."""

from collections.abc import Mapping

from shardsched.conf.parsing.problems import Problem, shown, without_password
from shardsched.conf.parsing.schema import ROUTE_PREFIX, bracketed
from shardsched.conf.parsing.sections import Section
from shardsched.conf.settings import Route
from shardsched.model import plugins
from shardsched.model.errors import PluginFailed, suggestion

_DESTINATIONS = ("shard", "fallback")
_NOT_MATCHERS = (*_DESTINATIONS, "profile")


def build_routes(sections: Mapping[str, Section], problems: list[Problem]) -> tuple[Route, ...]:
    router = sections.get("router", Section())
    listed_at = router.places.get("routes", router.place)
    defined = {name.removeprefix(ROUTE_PREFIX): s for name, s in sections.items() if name.startswith(ROUTE_PREFIX)}
    unlisted = {name: _build_route(name, section, problems) for name, section in defined.items()}
    routes: list[Route] = []
    for written in router.values.get("routes", ()):
        # oslo ignores the case of section names.
        name = written.lower()
        if name in unlisted:
            routes.append(unlisted.pop(name))
        elif name in defined:
            problems.append(listed_at.error(f"[router] routes lists {shown(written)} twice; keep one"))
        else:
            mend = suggestion(name, defined) or "; add one, or take the name out"
            section = bracketed(ROUTE_PREFIX + written)
            problems.append(listed_at.error(f"[router] routes lists {shown(written)}, but there is no {section}{mend}"))
    for name in unlisted:
        message = f"{bracketed(ROUTE_PREFIX + name)} is not used; add its name to [router] routes"
        problems.append(defined[name].place.warning(message))
    for route in routes[:-1]:
        if set(defined[route.name].places) <= set(_NOT_MATCHERS):
            message = "matches every request, so the routes after it are never tried; list it last"
            problems.append(defined[route.name].place.warning(f"{bracketed(ROUTE_PREFIX + route.name)} {message}"))
    return tuple(routes)


def _build_route(name: str, section: Section, problems: list[Problem]) -> Route:
    where = bracketed(ROUTE_PREFIX + name)
    shards, fallback = (section.values.get(key, ()) for key in _DESTINATIONS)
    if "shard" not in section.places or section.values.get("shard") == ():
        problems.append(section.places.get("shard", section.place).error(f"{where} names no shard; add shard = NAME"))
    if both := sorted(set(shards) & set(fallback)):
        problems.append(section.places["fallback"].error(f"{where} fallback: {both[0]} is in shard too; keep one"))
    match = {key: listed for key, listed in section.values.items() if key not in _NOT_MATCHERS}
    for key, listed in match.items():
        if fault := _matcher_fault(key, listed):
            problems.append(section.places[key].error(f"{where} {key}: {' '.join(without_password(fault).split())}"))
    return Route(name, match, shards, fallback, section.values.get("profile"))


def _matcher_fault(name: str, listed: tuple[str, ...]) -> str | None:
    if not listed:
        return "the value is empty, so it would match nothing; list what to match, or remove it"
    try:
        plugins.installed(plugins.MATCHERS).classes[name](listed)
    except ValueError as fault:
        return str(fault) or "the matcher refuses these values"
    except Exception as error:  # A plugin can raise anything.
        return str(PluginFailed.blaming(name, error))
    return None

"""Builds the routes from `[router] routes` and `[route:NAME]`, and validates them. Routes send requests to shards."""

from shardsched.conf.opts.named_sections import ROUTE_PREFIX
from shardsched.conf.parsing.problems import Problem, format_header, mask_password, quote_masked
from shardsched.conf.settings import Route
from shardsched.conf.validation.sections import Section, Sections
from shardsched.model import plugins
from shardsched.model.errors import PluginFailed, suggestion

_NON_MATCHER_OPTIONS = {"shard", "fallback", "profile"}


def build_routes(sections: Sections, problems: list[Problem]) -> tuple[Route, ...]:
    router, route_sections = sections["router"], sections.with_prefix(ROUTE_PREFIX)
    unused_routes = {name: _build_route(name, section, problems) for name, section in route_sections.items()}
    routes: list[Route] = []
    for listed_name in router.values.get("routes", ()):
        # Section names ignore case.
        name = listed_name.lower()
        if name in unused_routes:
            routes.append(unused_routes.pop(name))
            continue
        hint = suggestion(name, route_sections) or "; add that section, or remove the name"
        no_such_section = f", but there is no {format_header(ROUTE_PREFIX + listed_name)}{hint}"
        cause = " twice; keep one" if name in route_sections else no_such_section
        problems.append(router.locations["routes"].error(f"[router] routes lists {quote_masked(listed_name)}{cause}"))
    for name in unused_routes:
        message = f"{format_header(ROUTE_PREFIX + name)} is not used; add its name to [router] routes"
        problems.append(route_sections[name].location.warning(message))
    for route in routes[:-1]:
        if (section := route_sections[route.name]).locations.keys() <= _NON_MATCHER_OPTIONS:
            message = "matches every request, so the routes after it are never tried; list it last"
            problems.append(section.location.warning(f"{format_header(ROUTE_PREFIX + route.name)} {message}"))
    return tuple(routes)


def _build_route(name: str, section: Section, problems: list[Problem]) -> Route:
    header, locations = format_header(ROUTE_PREFIX + name), section.locations
    shards, fallback = section.values.get("shard", ()), section.values.get("fallback", ())
    if "shard" not in locations or section.values.get("shard") == ():
        problems.append(locations.get("shard", section.location).error(f"{header} names no shard; add shard = NAME"))
    if overlap := sorted(set(shards) & set(fallback)):
        problems.append(locations["fallback"].error(f"{header} lists {overlap[0]} in shard and in fallback; keep one"))
    match = {key: patterns for key, patterns in section.values.items() if key not in _NON_MATCHER_OPTIONS}
    for key, patterns in match.items():
        if error := _find_matcher_error(key, patterns):
            problems.append(locations[key].error(f"{header} {key}: {' '.join(mask_password(error).split())}"))
    return Route(name, match, shards, fallback, section.values.get("profile"))


def _find_matcher_error(name: str, patterns: tuple[str, ...]) -> str | None:
    if not patterns:
        return "the value is empty, so it would match nothing; list the values to match, or remove the option"
    try:
        plugins.installed(plugins.MATCHERS).classes[name](patterns)
    except ValueError as error:
        return str(error) or "the matcher rejects these values"
    except Exception as error:  # A plugin can raise any exception.
        return str(PluginFailed.from_error(name, error))
    return None

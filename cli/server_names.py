"""Lets commands accept and show the names of Nova's servers, which shardsched's database knows only by UUID.

Outside Nova mode an instance's id is already its name, so these functions read nothing and change nothing.
"""

from collections.abc import Iterable
from contextlib import closing

from shardsched.adapters.nova.databases import servers
from shardsched.adapters.nova.databases.nova_databases import NovaDatabases
from shardsched.adapters.nova.databases.servers import FoundServers, Server
from shardsched.cli.views import messages
from shardsched.cli.views.server_names import ServerNames
from shardsched.conf.settings import NovaSettings, Settings
from shardsched.model.errors import InvalidInput, SchedulerError, Unreachable, quoted
from shardsched.model.text.names import check_name

_MAX_SERVERS_LISTED = 20


def read_server_names(settings: Settings, instances: Iterable[str]) -> ServerNames:
    """Read the names of these instances. If Nova's databases fail, warn and return the names that could be read."""
    if settings.nova is None or not (uuids := set(instances)):
        return ServerNames(None if settings.nova is None else {})
    try:
        with closing(NovaDatabases(settings.nova)) as databases:
            found_servers, errors = servers.with_uuids(databases, uuids)
    except SchedulerError as error:
        found_servers, errors = [], [str(error)]
    if len(found_servers) < len(uuids):
        for cause in errors:
            messages.warn(f"some servers' names are not shown: {cause}")
    return ServerNames({server.uuid: server.name for server in found_servers})


def resolve_instance(settings: Settings, text: str) -> str:
    """Return the UUID of the server that `text` names, even if that server is deleted.

    If no server matches, return `text` unchanged, because it may be another kind of id. Raises InvalidInput if several
    servers have the name.
    """
    if settings.nova is None:
        return text
    check_name(text, ())
    try:
        matches = _read_matches(settings.nova, text)
    except SchedulerError as error:
        messages.warn(f"{quoted(text)} is taken as an id, because servers' names cannot be read: {error}")
        return text
    server = _only_match(text, matches)
    return server.uuid if server else text


def require_server(nova: NovaSettings, name_or_uuid: str) -> Server:
    """Return the one server with this name or UUID. Raises InvalidInput if it is unknown, deleted or ambiguous."""
    check_name(name_or_uuid, ())
    server = _only_match(name_or_uuid, _read_matches(nova, name_or_uuid))
    if server is None:
        raise InvalidInput(f"Nova has no server {quoted(name_or_uuid)}")
    if server.is_deleted:
        raise InvalidInput(f"the server {quoted(server.name)} ({server.uuid}) has been deleted")
    return server


def _read_matches(nova: NovaSettings, text: str) -> FoundServers:
    with closing(NovaDatabases(nova)) as databases:
        matches = servers.matching(databases, text)
    if matches.cell_errors and not matches.servers:
        raise Unreachable(f"the server {quoted(text)} may be in a cell that cannot be read: {matches.cell_errors[0]}")
    return matches


def _only_match(text: str, matches: FoundServers) -> Server | None:
    """Return the one matching server, or None if there is none. Raises InvalidInput if several servers match."""
    candidates, errors = matches
    if len(candidates) > 1:
        raise InvalidInput(_describe_ambiguity(text, candidates))
    # A UUID is unique, but a name may also be used in a cell that could not be read.
    if errors and candidates[0].uuid != text.lower():
        messages.warn(f"another server may also be named {quoted(text)}, in a cell that cannot be read: {errors[0]}")
    return candidates[0] if candidates else None


def _describe_ambiguity(name: str, candidates: list[Server]) -> str:
    noun = "deleted servers" if candidates[0].is_deleted else "servers"
    lines = [f"{len(candidates):,} {noun} are named {quoted(name)}; give one of their UUIDs:"]
    lines += [f"  {server.uuid} on {server.host or 'no host'}" for server in candidates[:_MAX_SERVERS_LISTED]]
    if len(candidates) > _MAX_SERVERS_LISTED:
        lines.append(f"  and {len(candidates) - _MAX_SERVERS_LISTED:,} more")
    return "\n".join(lines)

"""Reads a trace (timestamped requests and releases), in shardsched's own format or a public data set's format."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from shardsched.api.validation.coerce import coerce
from shardsched.api.validation.requests import parse_names, parse_request
from shardsched.cli.files.formats.documents import JSON_SUFFIXES, YAML_SUFFIXES
from shardsched.cli.files.formats.input_file import InputFile, read_input_file
from shardsched.cli.files.public_traces import PUBLIC_TRACES, check_seconds
from shardsched.cli.files.requests import read_entries, warn_of_padded_names
from shardsched.model import limits
from shardsched.model.errors import InvalidInput
from shardsched.model.hosts.inventory import Inventory
from shardsched.model.input_struct import InputStruct
from shardsched.planning.simulation.trace import Arrival, Departure, Trace


class TraceFile(NamedTuple):
    trace: Trace
    read_hosts: Callable[[], Inventory] | None = None  # Reads the hosts that were published with the trace.


class _EventTiming(InputStruct, frozen=True):
    at: float | None = None  # The event's time in seconds. If it is omitted, the previous event's time is used.
    duration: float | None = None  # The seconds until a request's instances are released.


class _ReleaseEvent(InputStruct, frozen=True):
    release: tuple[str, ...]


def read_trace(path: str, seed: int = 0) -> TraceFile:
    """Read a trace from a file or from a public trace's folder. Events with equal times keep the file's order."""
    source = read_input_file(_default_file(Path(path)) if Path(path).is_dir() else path)
    is_json_or_yaml = source.suffix in JSON_SUFFIXES + YAML_SUFFIXES
    data_set = None if is_json_or_yaml else next((each for each in PUBLIC_TRACES if each.recognizes(source)), None)
    unsorted_events = data_set.read_arrivals(source, seed) if data_set else _read_events(source)
    events = sorted(unsorted_events, key=lambda event: event.at)
    trace = Trace(Path(source.name).name, events, data_set.credit if data_set else "")
    if not trace.arrivals:
        raise InvalidInput(f"{source.name} holds no requests")
    warn_of_padded_names(arrival.request for arrival in trace.arrivals)
    if data_set and (read_hosts := data_set.read_hosts) and data_set.hosts_file:
        hosts_path = str(Path(source.name).with_name(data_set.hosts_file))
        return TraceFile(trace, lambda: read_hosts(read_input_file(hosts_path)))
    return TraceFile(trace)


def _default_file(folder: Path) -> str:
    names = [data_set.default_file for data_set in PUBLIC_TRACES]
    if path := next((folder / name for name in names if (folder / name).is_file()), None):
        return str(path)
    raise InvalidInput(f"the folder {folder} has none of {', '.join(names)}; give the path of the trace's file")


def _read_events(source: InputFile) -> list[Arrival | Departure]:
    now = 0.0

    def read(raw: object, from_yaml: bool) -> Arrival | Departure:
        nonlocal now
        if not isinstance(raw, dict):
            raise InvalidInput("expected a request or a `release`, with its time in `at`, or a known public trace")
        fields = dict(raw)
        timing_keys = ("at",) if "release" in fields else ("at", "duration")
        timing = coerce(
            {key: fields.pop(key) for key in timing_keys if key in fields}, _EventTiming, from_yaml=from_yaml
        )
        for key, seconds in (("at", timing.at), ("duration", timing.duration)):
            if seconds is not None:
                check_seconds(seconds, (key,))
        now = now if timing.at is None else timing.at
        if "release" in fields:
            names = list(coerce(fields, _ReleaseEvent, from_yaml=from_yaml).release)
            return Departure(now, parse_names(names, "release", limits.INSTANCES_PER_REQUEST))
        return Arrival(now, parse_request(fields, from_yaml=from_yaml), timing.duration)

    return read_entries(source, read)

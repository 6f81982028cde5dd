"""Renders the HTML status page. The page runs no script and fetches nothing, as its content security policy demands."""

import base64
import datetime
import hashlib
import time
from collections import Counter
from collections.abc import Iterable, Sequence
from importlib import resources
from typing import NamedTuple

import jinja2
from markupsafe import Markup

from shardsched.conf import summaries
from shardsched.conf.rules import resolve
from shardsched.conf.settings import RuleOptionValue, RuleSettings, Settings
from shardsched.db.reporting.listings import ShardSummary
from shardsched.model.errors import InvalidInput
from shardsched.model.reports.history import HistoryRecord
from shardsched.model.text.names import check_name
from shardsched.router.status import warnings
from shardsched.router.status.collector import StatusCollector
from shardsched.router.status.warnings import DeploymentStatus

_STANDARD_COLUMNS = ("VCPU", "MEMORY_MB", "DISK_GB")
_MAX_MATCHING_IDS = 20
_FILES = resources.files(__package__)
_STYLE = _FILES.joinpath("page.css").read_text("utf-8")
_STYLE_HASH = base64.b64encode(hashlib.sha256(_STYLE.encode()).digest()).decode()

CONTENT_SECURITY_POLICY = (
    f"default-src 'none'; style-src 'sha256-{_STYLE_HASH}'; base-uri 'none'; form-action 'self'; frame-ancestors 'none'"
)


class _OptionRow(NamedTuple):
    name: str
    value: str
    source: str


class _SearchResult(NamedTuple):
    text: str  # What the user searched for.
    records: Sequence[HistoryRecord] = ()  # The records that the history has for it.
    problem: str = ""  # The message to show if there are no records.
    found_id: str = ""  # The id that the records are about. It differs from `text` if that is a server's name.
    matching_ids: Sequence[str] = ()  # The ids to choose from, if several servers have the name.


def render(collector: StatusCollector, searched_text: str) -> bytes:
    health, settings = collector.health(), collector.settings()
    deployment = None if health.database_error else collector.deployment_status()
    shards = deployment.shards if deployment else []
    is_too_slow = not (deployment or health.database_error)
    refusals = collector.refusals() if deployment else None
    search = _search(collector, searched_text) if searched_text else None
    text = _TEMPLATE.render(
        style=Markup(_STYLE),
        now=time.time(),
        settings=settings,
        errors=health.errors + (["the ledger could not be read in time"] if is_too_slow else []),
        deployment=deployment,
        shards=shards,
        columns=_columns(shards),
        options={each.shard: _options(deployment, each.shard, settings) for each in shards if deployment},
        sharding_warnings=warnings.find(deployment, settings) if deployment else [],
        refusals=refusals,
        search=search,
        names=collector.names_of(_instances_in(refusals or (), search)),
    )
    return text.encode(errors="replace")


def _search(collector: StatusCollector, text: str) -> _SearchResult:
    """Look `text` up in the history as a request or instance id. If that finds nothing, try it as a server's name."""
    try:
        check_name(text, ())
    except InvalidInput as error:
        return _SearchResult(text, problem=f"This is not an id: {error}.")
    records = collector.find_request(text)
    if records is None or records:  # The read failed, or it found records.
        return _search_result(collector, text, text, records)
    ids = collector.instances_named(text)
    if ids is None:
        problem = "The history does not have this id, and not all of Nova's cells could be searched for the name."
        return _SearchResult(text, problem=problem)
    if len(ids) > 1:
        are_all_shown = len(ids) <= _MAX_MATCHING_IDS
        choice = "one" if are_all_shown else f"one of the first {_MAX_MATCHING_IDS}, or search for a UUID"
        problem = f"{len(ids):,} servers have this name. Choose {choice}:"
        return _SearchResult(text, problem=problem, matching_ids=ids[:_MAX_MATCHING_IDS])
    if ids:
        return _search_result(collector, text, ids[0], collector.find_request(ids[0]))
    return _search_result(collector, text, text, [])


def _search_result(
    collector: StatusCollector, text: str, found_id: str, records: list[HistoryRecord] | None
) -> _SearchResult:
    if records is None:
        return _SearchResult(text, problem="The history could not be read. Try again.")
    size = collector.settings().router.history_size
    retention = f"keeps the decisions for the last {size:,} instances" if size else "is off: see [router] history_size"
    if found_id == text:
        not_found = "No request or instance has this id in the history"
    else:
        not_found = f"The server {found_id} is not in the history"
    return _SearchResult(text, records, f"{not_found}, which {retention}.", found_id)


def _instances_in(refusals: Iterable[HistoryRecord], search: _SearchResult | None) -> frozenset[str]:
    """Return the instances whose names the page may show. For a refusal, it shows only the first instance."""
    in_search = (instance for record in (search.records if search else ()) for instance in record.instances)
    in_refusals = (instance for record in refusals for instance in record.instances[:1])
    return frozenset((*in_search, *in_refusals))


def _columns(shards: Iterable[ShardSummary]) -> list[str]:
    """Return the resource classes that get a column each. All other classes share a single column."""
    shard_counts = Counter(name for shard in shards for name in shard.capacity)
    most_common = [name for name, _ in shard_counts.most_common(len(_STANDARD_COLUMNS))]
    return [name for name in _STANDARD_COLUMNS if name in shard_counts] or most_common


def _options(deployment: DeploymentStatus, shard: str, settings: Settings) -> list[_OptionRow]:
    """Return a shard's options. Prefer a running worker's report, as the worker may have different config files."""
    if workers := deployment.workers(shard):
        texts, sources = workers[0].settings, workers[0].sources
    else:
        rules = summaries.shard_settings(settings.rules, shard)
        texts, sources = summaries.as_texts(rules), summaries.sources(rules)
    # Add the options that come from the `conf:` metadata of the shard's aggregates. `resolve` needs only the names of
    # the profiles, to validate `conf:profile`, so each profile is passed without its options. `texts` already has a
    # `profile:NAME` entry that shows each profile's options.
    profiles: dict[str, dict[str, RuleOptionValue]] = {
        key.partition("profile:")[2]: {} for key in texts if "profile:" in key
    }
    resolved = resolve(RuleSettings(settings.rules.base, {}, profiles), shard, deployment.aggregates).settings
    from_metadata = {name: each for name, each in resolved.items() if each is not settings.rules.base.get(name)}
    texts, sources = texts | summaries.as_texts(from_metadata), sources | summaries.sources(from_metadata)
    # An option that was set somewhere has a source, and is listed before the defaults.
    names = sorted(texts.keys() - {"topic"}, key=lambda name: (name not in sources, name))
    return [_OptionRow(name, texts[name], sources.get(name, "")) for name in names]


def _abbreviate_number(amount: float) -> str:
    for size, suffix in ((1e12, "T"), (1e9, "G"), (1e6, "M")):
        if amount >= size:
            return f"{amount / size:.1f}{suffix}"
    return f"{amount:,}"


def _escape_invisible(value: object) -> object:
    """Escape characters that would be invisible in a name or would change the direction of the text."""
    if type(value) is str and not value.isprintable():
        return "".join(each if each.isprintable() else each.encode("unicode_escape").decode() for each in value)
    return value


ENVIRONMENT = jinja2.Environment(
    autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True, finalize=_escape_invisible
)
ENVIRONMENT.filters |= {
    "number": "{:,}".format,
    "short": _abbreviate_number,
    "utc": lambda timestamp: f"{datetime.datetime.fromtimestamp(timestamp, datetime.UTC):%Y-%m-%d %H:%M:%S} UTC",
    "matches": summaries.format_matchers,
    "digest": summaries.digest,
}
_TEMPLATE = ENVIRONMENT.from_string(_FILES.joinpath("page.html").read_text("utf-8"))

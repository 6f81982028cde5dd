"""The metrics that plugins add: Prometheus collectors, listed in a plugin's `metrics`."""

import logging
from collections.abc import Iterator, Mapping
from typing import Any

from shardsched.engine.framework.profile import Framework, name_of
from shardsched.rpc.protocol import MetricFamily

LOG = logging.getLogger(__name__)

_OUR_PREFIX = "shardsched_"
_OUR_LABELS = ("shard", "worker", "profile")


def gather(lineups: Mapping[str | None, Framework]) -> list[MetricFamily]:
    """A plugin whose metrics are at fault loses them, and spoils no scrape."""
    families: dict[str, MetricFamily] = {}
    shared: set[type] = set()
    for profile, lineup in lineups.items():
        for plugin in lineup.everyone:
            # Each profile has an instance of its own, but the class's collectors count for all of them.
            is_own = "metrics" in getattr(plugin, "__dict__", ())
            if not is_own and type(plugin) in shared:
                continue
            shared.add(type(plugin))
            try:
                for family in list(_families(plugin, {"profile": profile} if profile and is_own else {})):
                    families.setdefault(family.name, family._replace(samples=[])).samples.extend(family.samples)
            except Exception as error:
                LOG.warning("The metrics of the plugin %s are left out: %s", name_of(plugin), error)
    return list(families.values())


def _families(plugin: Any, labels: dict[str, str]) -> Iterator[MetricFamily]:
    for collector in getattr(plugin, "metrics", ()):
        for family in collector.collect():
            if family.name.startswith(_OUR_PREFIX):
                raise ValueError(f"{family.name} must not begin with {_OUR_PREFIX}")
            samples = [
                (sample.name, _exported(sample.labels) | labels, float(sample.value)) for sample in family.samples
            ]
            yield MetricFamily(family.name, str(family.documentation), family.type, samples)


def _exported(labels: Mapping[str, object]) -> dict[str, str]:
    """A label that clashes with one of ours is renamed, as Prometheus would."""
    return {f"exported_{name}" if name in _OUR_LABELS else name: str(value) for name, value in labels.items()}

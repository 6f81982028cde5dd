"""Gathers the Prometheus collectors that plugins list in their `metrics`."""

import logging
from collections.abc import Iterator, Mapping
from typing import Any

from shardsched.engine.framework.profile import Framework, name_of
from shardsched.rpc.protocol import MetricFamily

LOG = logging.getLogger(__name__)

_OUR_PREFIX = "shardsched_"
_OUR_LABELS = ("shard", "worker", "profile")


def gather(frameworks: Mapping[str | None, Framework]) -> list[MetricFamily]:
    """Collect every plugin's metrics.

    A plugin whose metrics are invalid is left out, so that the scrape still succeeds.
    """
    families: dict[str, MetricFamily] = {}
    seen_classes: set[type] = set()
    for profile, framework in frameworks.items():
        for plugin in framework.all_plugins:
            # Each profile has its own plugin instance, but collectors on the class are shared by all of them.
            is_per_instance = "metrics" in getattr(plugin, "__dict__", ())
            if not is_per_instance and type(plugin) in seen_classes:
                continue
            seen_classes.add(type(plugin))
            try:
                for family in list(_families(plugin, {"profile": profile} if profile and is_per_instance else {})):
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
    """Rename a label that clashes with one of ours, as Prometheus would."""
    return {f"exported_{name}" if name in _OUR_LABELS else name: str(value) for name, value in labels.items()}

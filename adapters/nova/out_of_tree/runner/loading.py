"""Imports and instantiates the out-of-tree filter and weigher classes, by the names that nova-scheduler accepts."""

from __future__ import annotations

import importlib
import inspect
from typing import Any

from nova.scheduler import filters, weights
from oslo_utils import importutils

from .channel import WorkerConnection

# This imports Nova's own filters once, in the fork server, so that each forked process does not have to.
filters.all_filters()


def load_filters(channel: WorkerConnection, available: list[str], names: list[str], built_in: list[str]) -> list[Any]:
    """Instantiate the filters in `names`. `built_in` names the enabled filters that shardsched runs itself."""
    importlib.invalidate_caches()  # A package may have been installed since the fork server started.
    classes = {}
    for path in available:
        channel.set_running(path)
        for cls in filters.HostFilterHandler().get_matching_classes([path]):
            # A class replaces a built-in filter only if `available_filters` lists the class's own path. If the
            # class is only returned by a listed function, shardsched would silently run the built-in filter instead.
            if cls.__name__ in built_in and not cls.__module__.startswith("nova.scheduler.filters."):
                class_path = f"{cls.__module__}.{cls.__name__}"
                cause = f"it provides a replacement for Nova's {cls.__name__}, which must be listed by its own path"
                raise LookupError(f"{cause}; add {class_path} to available_filters")
            classes[cls.__name__] = cls
    loaded = []
    for name in names:
        channel.set_running(name)
        if name not in classes:
            raise LookupError("no entry of available_filters has a filter with this name")
        loaded.append(classes[name]())
    return loaded


def load_weighers(channel: WorkerConnection, paths: list[str], may_call_functions: bool) -> list[Any]:
    loaded = []
    for path in paths:
        channel.set_running(path)
        # If a path names a function, Nova calls it to get classes. A path from aggregate metadata must name a class,
        # because otherwise the metadata could make this process call any function.
        if not may_call_functions and not inspect.isclass(importutils.import_class(path)):
            raise TypeError("an aggregate's conf:weight_classes can name only classes")
        loaded += [cls() for cls in weights.HostWeightHandler().get_matching_classes([path])]
    return loaded


def overrides_filter_all(host_filter: Any) -> bool:
    return getattr(host_filter.filter_all, "__func__", None) is not filters.BaseHostFilter.filter_all


def runs_once_per_request(host_filter: Any) -> bool:
    """Return whether the filter is sure to run for only the first instance of a request."""
    overrides_run_for_index = type(host_filter).run_filter_for_index is not filters.BaseHostFilter.run_filter_for_index
    return bool(host_filter.run_filter_once_per_request) and not overrides_run_for_index

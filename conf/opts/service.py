"""Options of the [DEFAULT], [router], [queue] and [status] sections."""

import re
from typing import Final

from oslo_config import cfg

from shardsched.conf import plugin_catalog
from shardsched.conf.parsing.problems import quote_masked
from shardsched.conf.parsing.values import ValidatedOpt, index_opts
from shardsched.conf.settings import QueueSettings, RouterSettings
from shardsched.model.text.urls import validate_transport_url


def _validate_queue_name_part(name: str) -> str:
    # Broker queues are named `TOPIC.SHARD` and `TOPIC.router@HOST`, and AMQP limits a name to 255 bytes.
    if not re.fullmatch(r"[\w.:-]{1,100}", name, re.ASCII):
        raise ValueError(f"expected 1 to 100 letters, digits or characters from '.-_:', got {quote_masked(name)}")
    return name


def _parse_address(text: str) -> tuple[str, int]:
    match = re.fullmatch(r"(?:\[([0-9a-fA-F:.]+)\]|([\w.-]{1,253})):(\d{1,5})", text, re.ASCII)
    if not match or int(match[3]) > 65_535:
        raise ValueError(f"expected HOST:PORT, such as 127.0.0.1:9464 or [::1]:9464, got {quote_masked(text)}")
    return match[1] or match[2], int(match[3])


def _seconds_opt(name: str, minimum: float, help_text: str) -> cfg.Opt:
    return cfg.FloatOpt(name, default=getattr(QueueSettings, name), min=minimum, max=365 * 86_400, help=help_text)


DEFAULT_OPTS: Final = index_opts(
    ValidatedOpt(
        "transport_url",
        validate_transport_url,
        secret=True,
        help="URL of the message broker, such as rabbit://USER:PASSWORD@HOST:5672/. "
        "If unset, the router and the workers run inside the command's own process.",
    ),
    ValidatedOpt(
        "control_exchange",
        _validate_queue_name_part,
        default="nova",
        help="The exchange for the scheduler's topics. Callers must use the same exchange.",
    ),
    ValidatedOpt(
        "host",
        _validate_queue_name_part,
        sample_default="<this machine's name>",
        help="The name under which the router and the workers on this machine register.",
    ),
    cfg.IntOpt(
        "nova_release",
        min=29,
        max=34,
        help="In Nova mode, the major version of Nova whose scheduling behaviour to match. If unset, it is detected.",
    ),
)

ROUTER_OPTS: Final = index_opts(
    ValidatedOpt(
        "topic",
        _validate_queue_name_part,
        default=RouterSettings.topic,
        help="The RPC topic that callers send to. The workers of a shard listen on TOPIC.SHARD.",
    ),
    cfg.FloatOpt(
        "timeout",
        default=RouterSettings.timeout,
        min=0.001,
        max=86_400,
        help="Seconds until a request's deadline. After its deadline, a request cannot claim resources.",
    ),
    cfg.ListOpt(
        "routes",
        default=[],
        help="Names of the [route:NAME] sections to try, in order. A request that matches no route goes to the default "
        "shard. Each section sets `shard`, optionally `fallback` and `profile`, and the fields to match: flavor, "
        "project, zone, image, traits, resources, devices, extra_specs, image_properties or hints.",
    ),
    *(
        cfg.IntOpt(
            f"max_{unit}_per_shard",
            default=getattr(RouterSettings, f"max_{unit}_per_shard"),
            min=1,
            help=f"Maximum number of {unit} that can wait for one shard in one router. "
            f"Further {unit} fail with `overloaded`.",
        )
        for unit in ("calls", "requests")
    ),
    cfg.IntOpt(
        "history_size",
        default=RouterSettings.history_size,
        min=0,
        help="Number of instances whose decisions are kept in the history. `shardsched why` and the status page use "
        "the history. The oldest decisions are deleted first. 0 disables the history.",
    ),
    cfg.FloatOpt(
        "step_back_after",
        default=RouterSettings.step_back_after,
        min=0,
        help="In Nova mode, the seconds of continuous failure after which the router leaves Nova's requests to other "
        "schedulers. The failure can be in Placement, the mirror (shardsched's copy of Nova's hosts), the database or "
        "the workers.",
    ),
    cfg.BoolOpt(
        "detailed_faults",
        default=RouterSettings.detailed_faults,
        help="Put host counts, shard names and errors into the fault messages that Nova shows to tenants.",
    ),
    cfg.BoolOpt(
        "nova_protocol",
        default=RouterSettings.nova_protocol,
        help="Outside Nova mode, also serve nova-scheduler's RPC methods from shardsched's own database. "
        "Nothing is claimed in Placement, so use this only for trials, never for a real cloud.",
    ),
)

QUEUE_OPTS: Final = index_opts(
    ValidatedOpt(
        "order",
        plugin_catalog.resolve_queue_order,
        default=QueueSettings.order,
        help="The plugin that sorts the queued requests: Priority, FairShare, or one of your own.",
    ),
    _seconds_opt(
        "initial_backoff", 0.01, "Seconds before a refused request is retried. The delay doubles with each refusal."
    ),
    _seconds_opt("max_backoff", 0.01, "Maximum number of seconds before a refused request is retried."),
    _seconds_opt(
        "reserve_after",
        0,
        "Seconds of waiting after which a request may reserve capacity as it becomes free. One request at a time "
        "can do so in each shard. 0 disables reservations, which lets small requests starve a large one.",
    ),
    _seconds_opt("gang_timeout", 0.01, "Seconds until an incomplete gang times out, counted from its first request."),
    _seconds_opt(
        "preemption_hold", 0.01, "Seconds for which capacity is reserved for a preemptor while its victims are removed."
    ),
    cfg.IntOpt(
        "max_waiting",
        default=QueueSettings.max_waiting,
        min=1,
        help="Maximum number of requests in the queue. Further requests fail with `overloaded`.",
    ),
    _seconds_opt("keep_outcomes", 1, "Seconds for which the outcome of a submitted request can be polled."),
)

STATUS_OPTS: Final = index_opts(
    ValidatedOpt(
        "listen",
        _parse_address,
        help="HOST:PORT on which a router serves its status page, /metrics, /healthz and /readyz. They are read-only "
        "and have no authentication. If unset, they are not served. Changing this option requires a restart.",
    )
)

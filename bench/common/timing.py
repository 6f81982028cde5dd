"""Shared by the benchmarks: a deployment on private servers with their default durability, and timing functions."""

import contextlib
import logging
import os
import platform
import statistics
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import oslo_messaging
import psutil
from oslo_config import cfg

from harness.deployments import Deployment
from harness.servers import MariaDB, RabbitMQ

logging.getLogger("oslo").setLevel(logging.CRITICAL)
logging.getLogger("oslo_messaging").setLevel(logging.CRITICAL)

CALLERS = 32
# Each program is recognized by a word in its command line.
PROGRAMS = {"mariadbd": "MariaDB", "beam.smp": "RabbitMQ", "noop_": "no-op", " router": "router", " worker": "worker"}


@contextlib.contextmanager
def deployment(config="", database=MariaDB, kind=Deployment):
    """Yield a Deployment, with its servers in the attributes `broker` and `database`."""
    with (
        tempfile.TemporaryDirectory() as folder,
        RabbitMQ(durable=True) as broker,
        database(durable=True) as server,
        kind(Path(folder), server.new_database(), broker.url, config) as cloud,
    ):
        cloud.broker, cloud.database, cloud.forks = broker, server, False
        yield cloud


def bare_transport(url):
    conf = cfg.ConfigOpts()
    conf([], default_config_files=[])
    return oslo_messaging.get_rpc_transport(conf, url=url)


def bare_client(url, topic="scheduler", namespace="shardsched"):
    """Return a plain oslo.messaging client."""
    target = oslo_messaging.Target(exchange="nova", topic=topic, namespace=namespace, version="1.0")
    return oslo_messaging.get_rpc_client(bare_transport(url), target)


def seconds(call, argument):
    started = time.perf_counter()
    call(argument)
    return time.perf_counter() - started


def median_ms(call, arguments):
    return 1000 * statistics.median(seconds(call, argument) for argument in arguments)


def calls_per_second(call, arguments, callers=CALLERS):
    with ThreadPoolExecutor(callers) as pool:
        return len(arguments) / seconds(lambda _: list(pool.map(call, arguments)), None)


def peak_megabytes(process):
    status = dict(line.split(":", 1) for line in Path(f"/proc/{process.pid}/status").read_text().splitlines())
    return int(status["VmHWM"].split()[0]) / 1024


def describe_machine():
    return f"{os.cpu_count()} cores, {platform.machine()}, Python {platform.python_version()}"


def format_ratios(ratios):
    return f"{statistics.median(ratios):.2f} x ({min(ratios):.2f} to {max(ratios):.2f})"


def cpu_seconds(programs=PROGRAMS):
    """Return the CPU seconds used so far by this process and by each kind of its descendants."""
    spent = Counter(callers=time.process_time())
    for child in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            command = " ".join(child.cmdline())
            if program := next((name for word, name in programs.items() if word in command), None):
                spent[program] += sum(child.cpu_times()[:2])
    return spent


def own_cpu_seconds():
    spent = cpu_seconds()
    return spent["router"] + spent["worker"]

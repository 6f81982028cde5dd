"""Options of oslo.messaging and oslo.log either work, or `config check` and the services say what to change."""

import json
import re
import uuid
from urllib.parse import urlsplit

import amqp
import oslo_messaging
import pytest

from harness.deployments import host, request
from harness.tls_proxy import make_certificate, tls_proxy
from shardsched.api import Placed
from shardsched.cli.main import main
from shardsched.rpc.transport import open_transport

QUORUM = {"rabbit_quorum_queue": "true"}
STREAMS = QUORUM | {"rabbit_transient_quorum_queue": "true", "rabbit_stream_fanout": "true"}
NOTIFYING = "[oslo_messaging_notifications]\ndriver = messagingv2\ntransport_url = "
LOG_CONFIG = """
[loggers]
keys = root, nova
[handlers]
keys = file, null
[formatters]
keys = context
[logger_root]
level = WARNING
handlers = null
[logger_nova]
level = INFO
handlers = file
qualname = nova
[handler_null]
class = logging.NullHandler
args = ()
[handler_file]
class = {handler}
args = ('{path}',)
formatter = context
[formatter_context]
class = oslo_log.formatters.ContextFormatter
"""


@pytest.fixture(scope="module")
def broker_url(rabbitmq):
    return rabbitmq.new_vhost().partition("?")[0]


@pytest.fixture
def cloud(deploy, broker_url):
    """A deployment whose `set_options` gives it a topic and an exchange that no other test uses."""
    cloud, name = deploy(), uuid.uuid4().hex
    # A folder with no file would get a warning.
    (cloud.folder / "conf.d/empty.conf").touch()

    def set_options(url=broker_url, general="", **rabbit_options):
        lines = [f"[DEFAULT]\ntransport_url = {url}\ncontrol_exchange = {name}\n{general}\n[router]\ntopic = {name}"]
        lines += ["[oslo_messaging_rabbit]", *(f"{option} = {value}" for option, value in rabbit_options.items())]
        cloud.configure("\n".join(lines))

    cloud.set_options, cloud.topic = set_options, name
    return cloud


@pytest.fixture
def problems(cloud, capsys):
    def problems(severity="error"):
        main(cloud.arguments("config", "check", "--format", "json"))
        rows = map(json.loads, capsys.readouterr().out.splitlines())
        return [row["message"] for row in rows if row.get("severity") == severity]

    return problems


def assert_service_exits_with(cloud, message):
    process = cloud.start("worker", "--shard", "default")
    assert process.wait() == 2
    assert message in process.log.read_text()
    assert "Traceback" not in process.log.read_text()


def assert_services_work(cloud):
    processes = cloud.start_all(default=1)
    cloud.client.report({"hosts": [host("a")]})
    (cloud.folder / "request.json").write_text(json.dumps(request("vm")))
    assert main(cloud.arguments("schedule", str(cloud.folder / "request.json"))) == 0
    assert isinstance(cloud.client.schedule(request("vm")), Placed)
    return processes


def listen(cloud, **rabbit_options):
    """Declare the topic's queues and exchanges as any oslo.messaging server does, and return the open transport."""
    cloud.set_options(**{"rabbit_qos_prefetch_count": 1} | rabbit_options)
    transport = open_transport(cloud.loaded.oslo_conf)
    return transport._listen(oslo_messaging.Target(topic=cloud.topic, server="other"), 1, None)


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        (QUORUM, {}),
        ({}, QUORUM),
        ({"amqp_durable_queues": "true"}, {}),
        ({"amqp_durable_queues": "true"}, QUORUM),
        (QUORUM | {"rabbit_quorum_delivery_limit": "3"}, {"rabbit_ha_queues": "true"}),
        ({"amqp_auto_delete": "true"}, {}),
        (STREAMS, QUORUM),
        (STREAMS | {"rabbit_transient_queues_ttl": "60"}, STREAMS),
        (QUORUM, STREAMS),
    ],
)
def test_the_check_names_the_queue_options_that_match_the_broker(cloud, problems, theirs, ours):
    listener = listen(cloud, **theirs)
    assert problems() == []
    cloud.set_options(**ours)
    [message] = problems()
    corrections = dict(re.findall(r"(\w+) = (\w+)", message))
    assert corrections
    cloud.set_options(**ours | corrections)
    assert problems() == []
    for each in (listen(cloud, **ours | corrections), listener):
        each.cleanup()


def test_a_service_exits_with_the_message_about_the_queue_options(cloud, problems):
    listen(cloud, **QUORUM).cleanup()
    cloud.set_options()
    assert "; set rabbit_quorum_queue = true in [oslo_messaging_rabbit]" in problems()[0]
    assert_service_exits_with(cloud, problems()[0])


def test_durable_queues_pass_on_a_broker_with_transient_ones_as_the_library_falls_back(cloud, problems):
    listen(cloud).cleanup()
    listen(cloud, amqp_durable_queues="true").cleanup()
    assert problems() == []


def test_the_check_creates_no_queue_and_no_exchange(cloud, problems, broker_url):
    cloud.set_options(**STREAMS)
    assert problems() == []
    url = urlsplit(broker_url)
    with amqp.Connection(f"{url.hostname}:{url.port}", virtual_host=url.path[1:]) as broker:
        for name in (cloud.topic, f"{cloud.topic}_fanout", f"{cloud.topic}.default"):
            with pytest.raises(amqp.NotFound):
                broker.channel().queue_declare(name, passive=True)
            with pytest.raises(amqp.NotFound):
                broker.channel().exchange_declare(name, "topic", passive=True)


def test_a_mistake_in_the_connection_is_an_error_and_a_closed_port_a_warning(cloud, problems, broker_url, closed_port):
    for url, options, cause in (
        (broker_url.replace(":guest@", ":hunter2@"), {}, "refuses the user or the password"),
        (f"{broker_url}-missing", {}, "has no virtual host"),
        (broker_url, {"ssl": "true", "ssl_ca_file": cloud.folder / "missing.pem"}, "ssl_ca_file: cannot read"),
        (broker_url, {"ssl": "true", "ssl_version": "TLSv9"}, "Invalid SSL version"),
        (broker_url, {"rabbit_stream_fanout": "true"}, "need rabbit_transient_quorum_queue"),
        (broker_url, QUORUM | {"rabbit_ha_queues": "true"}, "rabbit_ha_queues"),
        (broker_url, {"rpc_conn_pool_size": "1"}, "conn_pool_min_size"),
    ):
        cloud.set_options(url, **options)
        [message] = problems()
        assert (cause in message, "hunter2" in message) == (True, False), message
    closed = f"guest:guest@127.0.0.1:{closed_port}"
    cloud.set_options(f"rabbit://{closed}/")
    assert (problems(), "cannot reach the broker" in problems("warning")[0]) == ([], True)
    cloud.set_options(broker_url.replace("//", f"//{closed},"))
    assert problems() == problems("warning") == []


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("kafka://user:hunter2@{address}/", "needs the Python package confluent_kafka"),
        ("rabit://user:hunter2@{address}/", "did you mean 'rabbit'"),
        ("user:hunter2@{address}", "expected a URL"),
        ("rabbit://user:hunter2@127.0.0.1:port/", "expected HOST or HOST:PORT"),
        ("rabbit://{address}?hunter2=x@{address}/", "cannot separate the password"),
        ("rabbit://user:hunter2@{address}/?colour=red", "'colour', which is not an option of [oslo_messaging_rabbit]"),
        ("rabbit://user:hunter2@{address}/?ssl=perhaps", "an invalid value"),
    ],
)
def test_the_check_names_an_unusable_notification_url_without_its_password(cloud, problems, closed_port, url, cause):
    cloud.set_options(general=NOTIFYING + url.format(address=f"127.0.0.1:{closed_port}"))
    [message] = problems()
    assert message.startswith("[oslo_messaging_notifications] transport_url")
    assert (cause in message, "hunter2" in message) == (True, False), message


def test_the_check_does_not_connect_for_notifications_and_warns_of_an_unknown_driver(cloud, problems, closed_port):
    cloud.set_options(general=f"{NOTIFYING}rabbit://127.0.0.1:{closed_port}/\ndriver = loog")
    [warning] = problems("warning")
    assert (problems(), "driver 'loog' is not installed" in warning) == ([], True)


def test_tracing_without_opentelemetry_gives_one_warning(cloud, problems):
    cloud.set_options(general="[oslo_messaging_tracing]\ntracing_enabled = true")
    [warning] = problems("warning")
    assert "pip install 'oslo.messaging[tracing-http]'" in warning
    for process in assert_services_work(cloud):
        log = process.log.read_text()
        assert (log.count(warning), "Traceback" in log) == (1, False)


def test_a_router_with_an_unusable_notification_url_logs_an_error_and_schedules(cloud, problems, closed_port):
    cloud.set_options(general=f"{NOTIFYING}kafka://user:hunter2@127.0.0.1:{closed_port}/")
    [message] = problems()
    log = "".join(process.log.read_text() for process in assert_services_work(cloud))
    assert re.search(f"ERROR .*Running without notifications: {re.escape(message)}", log)
    assert "hunter2" not in log


def test_a_certificate_for_another_name_is_accepted_only_on_request(cloud, problems, broker_url):
    certificate, key = make_certificate(cloud.folder, "broker.test")
    plain_port = urlsplit(broker_url).port
    with tls_proxy(plain_port, certificate, key) as port:
        url, any_name = (
            broker_url.replace(f":{plain_port}/", f":{port}/"),
            {"ssl_enforce_hostname_verification": "false"},
        )
        cloud.set_options(url, ssl="true", ssl_ca_file=certificate)
        [message] = problems()
        assert "ssl_enforce_hostname_verification = false" in message
        assert_service_exits_with(cloud, message)
        cloud.set_options(url, ssl="true", ssl_ca_file=make_certificate(cloud.folder, "other.test")[0], **any_name)
        assert "is not trusted" in problems()[0]
        # OpenStack-Ansible puts the options in the URL.
        cloud.set_options(f"{url}?ssl=1&ssl_version=TLSv1_2&ssl_ca_file={certificate}", **any_name)
        assert problems() == []
        assert_services_work(cloud)


def test_the_queue_manager_and_a_dropped_option_are_ignored(cloud, broker_url):
    cloud.set_options(f"{broker_url}?use_queue_manager=true&heartbeat_in_pthread=false", use_queue_manager="true")
    assert_services_work(cloud)


@pytest.mark.parametrize(
    ("option", "cause"),
    [
        ("use_journal = true", "systemd-python"),
        ("log_dir = {folder}/missing", "cannot create files in"),
        ("log_dir = {folder}\nlog_file = conf.d", "cannot write"),
        ("log_config_append = {folder}/missing.conf", "No such file"),
        ("log_config_append = {folder}/unknown-class.conf", "'novalog.Handler' is not installed"),
        ("log_config_append = {folder}/unwritable.conf", "cannot create files in"),
        ("publish_errors = true", "publish_errors"),
    ],
)
def test_a_service_that_cannot_use_the_log_settings_says_so_and_logs_anyway(cloud, problems, option, cause):
    for name, handler in (("unknown-class", "novalog.Handler"), ("unwritable", "handlers.WatchedFileHandler")):
        (cloud.folder / f"{name}.conf").write_text(
            LOG_CONFIG.format(handler=handler, path=cloud.folder / "missing/log")
        )
    cloud.set_options(general=option.format(folder=cloud.folder))
    [warning] = problems("warning")
    assert cause in warning
    [worker] = cloud.start_all(routers=0, default=1)
    assert warning in worker.log.read_text()


def test_a_log_configuration_for_nova_applies_to_our_loggers(cloud, problems):
    log, config = cloud.folder / "nova.log", cloud.folder / "logging.conf"
    config.write_text(LOG_CONFIG.format(handler="FileHandler", path=log))
    cloud.set_options(general=f"log_config_append = {config}")
    assert (problems(), problems("warning"), log.exists()) == ([], [], False)
    log.touch()
    worker = cloud.start("worker", "--shard", "default")
    worker.log = log
    cloud.wait_for_log(worker, "Serving the ")

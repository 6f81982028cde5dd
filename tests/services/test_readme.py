"""Follows the README and docs/start.md on a broker and a database. Only the servers' addresses differ from them."""

import contextlib
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from harness.deployments import COMMAND
from harness.markdown import blocks
from harness.servers import Process, RabbitMQ4
from harness.servers.rabbitmq import vhost_of, without_options
from shardsched.api import Client, InvalidInput, Unreachable

ROOT = Path(__file__).parents[2]
STEPS = [*blocks(ROOT / "README.md"), *blocks(ROOT / "docs/start.md")]
BROKER = "rabbit://guest:guest@127.0.0.1:5672/"
OPTIONS = ["--config-file", "etc/shardsched.conf", "--config-dir", "etc/shardsched.conf.d"]


def block_with(words):
    [text] = [text for _, text in STEPS if words in text]
    return text


def run(*command, status=0):
    done = subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout


def shardsched_commands(script):
    lines = (shlex.split(line, comments=True) for line in script.splitlines())
    return [[*COMMAND, *OPTIONS, *words[1:]] for words in lines if words[0] == "sched"]


def test_the_set_up_serves_the_commands_and_the_python_examples(rabbitmq, mariadb, tmp_path, monkeypatch):
    broker = without_options(rabbitmq.new_vhost())
    monkeypatch.chdir(tmp_path)
    shutil.copytree(ROOT / "etc", "etc")
    statements = shlex.split(block_with("CREATE DATABASE"))[-1]
    run(mariadb.client, "--no-defaults", "--host=127.0.0.1", f"--port={mariadb.port}", "--user=root", "-e", statements)
    settings = block_with("transport_url").replace(BROKER, broker).replace(":3306/", f":{mariadb.port}/")
    Path("etc/shardsched.conf.d/local.conf").write_text(settings)
    *preparations, serve = shardsched_commands(block_with("sched serve"))
    for command in preparations:
        run(*command)
    service = Process(serve, tmp_path / "serve.log")
    try:
        shards = ("default", "ssd", "gpu")
        lines = ("Serving the topic", *(f"Serving the shard {shard}" for shard in shards))
        service.wait_until(lambda: all(line in service.log.read_text() for line in lines))
        for command in shardsched_commands(block_with("sched release")):
            run(*command, status=int("etc/too-big.json" in command))
        for kind, text in (*STEPS, *blocks(ROOT / "docs/api.md")):
            if kind == "python":
                assert BROKER in text
                run(sys.executable, "-I", "-c", text.replace(BROKER, broker))
        placed = run(*COMMAND, *OPTIONS, "allocations")
        assert all(name in placed for name in ("api-1", "api-2", "db-7", "db-8"))
        assert set(rabbitmq.control("list_queues", "--vhost", vhost_of(broker), "type").split()) == {"quorum"}
    finally:
        service.stop()
    assert "Traceback" not in service.log.read_text()


def test_a_client_that_lacks_a_queue_option_is_told_so(deploy, rabbitmq, transport_url):
    url = without_options(transport_url)
    deploy(transport_url=f"{url}?rabbit_quorum_queue=true&rabbit_transient_quorum_queue=true").start_all()
    with Client(url) as client, pytest.raises(Unreachable, match="use the same queue options as the services"):
        client.ping()
    # This client's reply queue is transient, which only some brokers deny.
    denial = pytest.raises(InvalidInput, match="denies transient queues; add")
    outcome = denial if isinstance(rabbitmq, RabbitMQ4) else contextlib.nullcontext()
    with Client(f"{url}?rabbit_quorum_queue=true") as client, outcome:
        client.ping()


def test_config_check_asks_for_the_queue_options_if_the_broker_needs_them(deploy, rabbitmq, transport_url):
    command = deploy(transport_url=without_options(transport_url)).command("config", "check")
    done = subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)
    is_denied = "denies transient queues" in " ".join((done.stdout + done.stderr).split())
    assert (done.returncode, is_denied) == ((2, True) if isinstance(rabbitmq, RabbitMQ4) else (0, False))


@pytest.mark.parametrize(
    ("query", "cause"),
    [("rabbit_quorum=true", "'rabbit_quorum', which is not an option"), ("rabbit_quorum_queue=sure", "invalid value")],
)
def test_a_mistake_in_the_urls_options_is_named(transport_url, query, cause):
    with pytest.raises(InvalidInput, match=cause):
        Client(f"{without_options(transport_url)}?{query}")

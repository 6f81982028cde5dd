"""The example package, installed with pip and used as docs/plugins.md uses it."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

from harness.deployments import Deployment, wait_until
from harness.monitoring import LISTEN, StatusClient

CHECKOUT = Path(__file__).resolve().parents[2]
EXAMPLE = CHECKOUT / "examples" / "rack-plugins"


def output_of(command):
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


class WithExample(Deployment):
    """A deployment whose service processes have the example package and its configuration."""

    def arguments(self, *arguments):
        return super().arguments("--config-file", str(EXAMPLE / "racks.conf"), *arguments)


def test_each_plugin_of_the_installed_package_takes_effect(tmp_path, transport_url):
    source = shutil.copytree(EXAMPLE, tmp_path / "source")
    offline = ["--no-index", "--no-build-isolation", "--no-deps"]
    output_of([sys.executable, "-I", "-m", "pip", "install", *offline, "--target", tmp_path / "site", source])
    config = f"{LISTEN}[profile:pack]\ncpu_weight_multiplier = -7\n"
    with WithExample(tmp_path, f"sqlite:///{tmp_path / 'ledger.db'}", transport_url, config) as cloud:
        output_of(cloud.command("inventory", "load", str(EXAMPLE / "fleet.csv")))
        site = StatusClient(cloud, cloud.start("serve"))
        wait_until(lambda: cloud.live_workers("default") and cloud.live_workers("batch"), "the workers")
        lines = (EXAMPLE / "requests.jsonl").read_text().splitlines()
        decisions = cloud.client.schedule_many([json.loads(line) for line in lines])
        assert [decision.shard for decision in decisions] == ["default", "default", "batch"]
        # Stock weighers would have chosen warm and batch-2, which have the most free.
        jobs = {"job-1": "batch-1", "job-2": "batch-1", "job-3": "batch-2"}
        assert cloud.placed() == {"web": "cool", "db": "warm"} | jobs

        def counted():
            samples = [each for each in site.scrape().samples if each.name == "rack_placed_instances_total"]
            return {(each.labels["shard"], each.labels["project"]): each.value for each in samples}

        wait_until(lambda: counted() == {("default", "shop"): 2, ("batch", "lab"): 3}, "the observer's counts")
        assert "profile:pack = cpu_weight_multiplier = -7.0" in site.fetch("/").text


def test_the_page_shows_the_packages_own_code():
    code = (EXAMPLE / "rack_plugins.py").read_text()
    page = (CHECKOUT / "docs" / "plugins.md").read_text()
    classes = re.findall(r"^class .*?(?=\n\n\n|\n\Z)", code, re.MULTILINE | re.DOTALL)
    assert len(classes) == 5
    assert [each for each in classes if each not in page] == []

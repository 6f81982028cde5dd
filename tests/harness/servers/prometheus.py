"""A Prometheus server that scrapes routers and evaluates the project's alerts."""

import json
import re
import urllib.error
import urllib.parse
import urllib.request
from pathlib import Path

import yaml

from harness.servers.base import LOOPBACK, Process, Server, find_program

ETC = Path(__file__).parents[3] / "etc"
# The values that Grafana gives the dashboard's variables when "All" is selected.
_VARIABLES = {"__rate_interval": "1m", "__range": "1h", "shard": ".*", "zone": ".*", "resource": ".*"}
_WITHOUT_PROXY = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class Prometheus(Server):
    """It loads the shipped rules unchanged, so an alert whose condition holds is still pending during a test."""

    def __init__(self, router_ports):
        super().__init__()
        self._program = find_program("prometheus", "prometheus")
        self._targets = [f"{LOOPBACK}:{port}" for port in router_ports]

    def get(self, path, **parameters):
        url = f"http://{LOOPBACK}:{self.port}/api/v1/{path}?{urllib.parse.urlencode(parameters)}"
        with _WITHOUT_PROXY.open(url, timeout=20) as response:
            return json.load(response)["data"]

    def query(self, expression):
        """Return the labels and the value of each series."""
        return [(it["metric"], float(it["value"][1])) for it in self.get("query", query=expression)["result"]]

    def active_alerts(self):
        """Return the summaries of the alerts whose condition holds, by the alert's name."""
        summaries = {}
        for alert in self.get("alerts")["alerts"]:
            summaries.setdefault(alert["labels"]["alertname"], []).append(alert["annotations"]["summary"])
        return summaries

    def dashboard(self, **variables):
        """Run the dashboard's queries. Return each panel's values by the legend that Grafana would show."""
        values = _VARIABLES | variables
        panels = {}
        for panel in json.loads((ETC / "grafana-dashboard.json").read_text())["panels"]:
            for target in panel.get("targets", ()):
                expression = re.sub(r"\$(\w+)", lambda match: values[match[1]], target["expr"])
                shown = panels.setdefault(panel["title"], {})
                for labels, value in self.query(expression):
                    legend = target["legendFormat"].replace("{{", "{").replace("}}", "}").format_map(labels)
                    assert legend not in shown, f"{panel['title']} shows {legend!r} twice"
                    shown[legend] = value
        return panels

    def _initialize(self):
        config = {
            "global": {"scrape_interval": "1s", "evaluation_interval": "500ms"},
            "rule_files": [str(ETC / "alerts.yaml")],
            "scrape_configs": [{"job_name": "shardsched", "static_configs": [{"targets": self._targets}]}],
        }
        (self.folder / "prometheus.yml").write_text(yaml.safe_dump(config))

    def _launch(self):
        options = [
            f"--config.file={self.folder / 'prometheus.yml'}",
            f"--storage.tsdb.path={self.folder / 'data'}",
            f"--web.listen-address={LOOPBACK}:{self.port}",
            "--scrape.discovery-reload-interval=100ms",
        ]
        return Process([self._program, *options], self.folder / "log")

    def _is_ready(self):
        try:
            return self.query("vector(1)") != []
        except (urllib.error.URLError, ConnectionError):
            return False

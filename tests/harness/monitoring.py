"""Reads a router's status server, as Prometheus and a browser do."""

import html
import http.client
import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path
from urllib.parse import urlencode

import pytest
from prometheus_client.parser import text_string_to_metric_families

LISTEN = "[status]\nlisten = 127.0.0.1:0\n"


class StatusClient:
    def __init__(self, cloud, router):
        cloud.wait_for_log(router, "The status page is at")
        self.port = int(re.search(r"page is at http://127.0.0.1:(\d+)/", router.log.read_text())[1])

    @classmethod
    def at(cls, port):
        client = cls.__new__(cls)
        client.port = int(port)
        return client

    def fetch(self, path, method="GET"):
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=20)
        try:
            connection.request(method, path)
            response = connection.getresponse()
            response.text = response.read().decode()
            return response
        finally:
            connection.close()

    def scrape(self):
        response = self.fetch("/metrics")
        assert response.status == 200
        return Scrape(response.text)

    def section(self, name, **query):
        """Return the text of one section of the page."""
        page = self.fetch(f"/?{urlencode(query)}").text
        assert not re.search(r"<(script|img)\b", page)
        [markup] = re.findall(rf'<section id="{name}">.*?</section>', page, re.DOTALL)
        return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", markup)).split())

    def browse(self, *options):
        return browse(f"http://127.0.0.1:{self.port}/", *options)


def browse(url, *options):
    """Open the URL in Chromium, and return its output and its console messages."""
    browser = program("chromium", "chromium-browser")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as profile:
        command = [
            browser,
            *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
            "--hide-scrollbars",
            *["--disable-background-networking", "--disable-component-update", "--enable-logging=stderr"],
            "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
            "--no-proxy-server",
            f"--user-data-dir={profile}",
            *["--no-sandbox"] * (os.geteuid() == 0),
            *options,
            url,
        ]
        ran = subprocess.run(command, capture_output=True, text=True, timeout=90, check=True)
    return ran.stdout, [line for line in ran.stderr.splitlines() if ":CONSOLE" in line]


class Scrape:
    def __init__(self, text):
        self.text = text
        self.samples = [sample for family in text_string_to_metric_families(text) for sample in family.samples]

    def matching(self, name, **labels):
        return [s for s in self.samples if s.name == f"shardsched_{name}" and labels.items() <= s.labels.items()]

    def total(self, name, **labels):
        found = self.matching(name, **labels)
        assert found, f"no series {name} {labels}"
        return sum(sample.value for sample in found)


def program(*names):
    found = next(filter(None, map(shutil.which, names)), None)
    if not found:
        pytest.skip(f"{names[0]} is not installed")
    return Path(found)

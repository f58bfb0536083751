"""A real Prometheus on loopback."""

import contextlib
import json
import socket
import subprocess
import urllib.error
import urllib.parse
import urllib.request

from tests.waiting import wait_until


def static_target(address):
    """A scrape config for one `HOST:PORT`."""
    return {"job_name": address, "static_configs": [{"targets": [address]}]}


class Prometheus:
    """It runs within the block. `tools` is the fixture `prometheus_tools`."""

    def __init__(self, tools, folder, scrape_configs, rule_files=(), interval="1s"):
        folder.mkdir(parents=True, exist_ok=True)
        config = {
            "global": {"scrape_interval": interval, "evaluation_interval": interval},
            "scrape_configs": scrape_configs,
            "rule_files": list(rule_files),
        }
        (folder / "prometheus.yaml").write_text(json.dumps(config, default=str))
        with socket.create_server(("127.0.0.1", 0)) as probe:
            address = f"127.0.0.1:{probe.getsockname()[1]}"
        self.url, self._log = f"http://{address}", folder / "prometheus.log"
        self._command = [
            tools / "prometheus",
            f"--config.file={folder / 'prometheus.yaml'}",
            f"--storage.tsdb.path={folder / 'data'}",
            f"--web.listen-address={address}",
        ]

    def __enter__(self):
        with self._log.open("w") as log:
            self._process = subprocess.Popen(self._command, stdout=log, stderr=subprocess.STDOUT)
        try:
            wait_until(self._is_ready, "Prometheus")
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self._process.kill()
        self._process.wait()

    def api(self, path, **parameters):
        """The `data` of an answer under /api/v1."""
        url = f"{self.url}/api/v1/{path}?{urllib.parse.urlencode(parameters)}"
        try:
            with urllib.request.urlopen(url, timeout=60) as answer:
                return json.load(answer)["data"]
        except urllib.error.HTTPError as error:
            raise AssertionError(f"{parameters}: {error.read().decode()}") from None

    def query(self, expression, **parameters):
        """The labels and the value of each series."""
        found = self.api("query", query=expression, **parameters)["result"]
        return [(series["metric"], float(series["value"][1])) for series in found]

    def query_range(self, expression, start, end, step=1):
        """The labels of each series, and its values by their Unix time."""
        found = self.api("query_range", query=expression, start=start, end=end, step=step)
        return [
            (series["metric"], {time: float(value) for time, value in series["values"]})
            for series in found["result"]
        ]

    def rules(self):
        """Each with its `name`, `health` and `lastError`."""
        return [rule for group in self.api("rules")["groups"] for rule in group["rules"]]

    def alerts(self, state="firing"):
        """By name, with its `labels` and `annotations`."""
        alerts = self.api("alerts")["alerts"]
        return {each["labels"]["alertname"]: each for each in alerts if each["state"] == state}

    def _is_ready(self):
        assert self._process.poll() is None, self._log.read_text()
        with contextlib.suppress(OSError), urllib.request.urlopen(f"{self.url}/-/ready", timeout=5):
            return True
        return False

"""Notifications to a real Alertmanager and a real ntfy, through an outage and a restart on both sides."""

import json
import subprocess
import time

import pytest
from harness import TOOLS, Sandbox, eventually, fetch, tool


class Alertmanager(Sandbox):
    def start(self):
        (self.dir / "config.yml").write_text("{route: {receiver: nobody}, receivers: [{name: nobody}]}")
        # Debian's build looks for its templates where the package would have put them.
        own_templates = 'mount --bind "$0" /usr/share && exec "$@"'
        self.process = self.spawn(
            *("unshare", "--mount", "sh", "-c", own_templates, TOOLS / "trixie/usr/share"),
            tool("alertmanager"),
            f"--config.file={self.dir}/config.yml",
            f"--storage.path={self.dir}/data",
            f"--web.listen-address=127.0.0.1:{self.port}",
            "--cluster.listen-address=",
        )
        eventually(lambda: fetch(f"{self.url}/-/ready")[0] == 200)

    def firing(self):
        return json.loads(fetch(f"{self.url}/api/v2/alerts")[1])


class Ntfy(Sandbox):
    def start(self):
        flags = (f"--listen-http=127.0.0.1:{self.port}", f"--cache-file={self.dir}/cache.db")
        self.process = self.spawn(tool("ntfy"), "serve", *flags)
        eventually(lambda: fetch(f"{self.url}/v1/health")[0] == 200)

    def messages(self):
        return [json.loads(line) for line in fetch(f"{self.url}/lab-gpus/json?poll=1")[1].splitlines()]


@pytest.fixture
def alertmanager():
    with Alertmanager() as made:
        yield made


@pytest.fixture
def ntfy():
    with Ntfy() as made:
        yield made


@pytest.fixture
def flags(node, alertmanager, ntfy):
    (node.dir / "targets").write_text(f"alertmanager {alertmanager.url}\nntfy {ntfy.url}/lab-gpus\n")
    return ("--notify-file", node.dir / "targets", "--host-name", "node7", "--public-url", "https://node7.example")


def targets_work(node):
    return [source["ok"] for source in node.ask("status")["sources"] if source["name"].startswith("notify_")]


def test_a_lost_gpu_is_told_once_and_its_return_too(node, alertmanager, ntfy, flags):
    node.env["GPULORE_INTERVAL"] = "200ms"
    node.drive({"gpus": 2})
    node.serve(*flags)
    eventually(lambda: node.ask("status")["ticks"] > 6)
    node.drive({"gpu1.fail": 15})
    eventually(lambda: targets_work(node) == [False, False])
    node.stop()
    node.serve(*flags, until="/healthz")
    alertmanager.start()
    ntfy.start()

    (alert,) = eventually(alertmanager.firing)
    labels = [alert["labels"][name] for name in ("kind", "severity", "host", "gpu_index")]
    assert labels == ["gpu_lost", "critical", "node7", "1"]
    assert "Drain the node" in alert["annotations"]["advice"]
    (message,) = eventually(ntfy.messages)
    assert (message["title"], message["priority"]) == ("CRITICAL node7 GPU 1: A lost GPU", 5)
    assert message["click"] == alert["generatorURL"] and message["click"].startswith("https://node7.example/#")
    eventually(lambda: targets_work(node) == [True, True])

    # Alertmanager forgets its alerts when it restarts, and is given the same one again.
    node.stop()
    for server in (alertmanager, ntfy):
        server.process.terminate()
        server.process.wait()
        server.start()
    assert alertmanager.firing() == []
    node.serve(*flags, until="/healthz")
    (again,) = eventually(alertmanager.firing)
    assert (again["fingerprint"], again["startsAt"]) == (alert["fingerprint"], alert["startsAt"])

    node.drive({"gpu1.fail": None})
    eventually(lambda: not node.ask("diagnose", active="true", min_severity="critical")["findings"])
    node.stop()
    # An end is told once the trouble has stayed away for a minute.
    node.set_clock(time.time() + 61)
    node.serve(*flags)
    eventually(lambda: alertmanager.firing() == [])
    eventually(lambda: len(ntfy.messages()) > 1)
    assert [message["title"].split()[0] for message in ntfy.messages()] == ["CRITICAL", "RESOLVED"]
    assert "lab-gpus" not in node.log()


def test_both_take_the_test_and_a_mistaken_kind_fails_it(node, alertmanager, ntfy, flags):
    def notify_test():
        return subprocess.run([node.binary, "notify-test", *flags], env=node.env).returncode

    alertmanager.start()
    ntfy.start()
    assert notify_test() == 0
    assert [alert["labels"]["alertname"] for alert in alertmanager.firing()] == ["GpuloreTest"]
    assert [message["title"][:12] for message in ntfy.messages()] == ["[test] node7"]
    for line in (f"ntfy {alertmanager.url}/lab-gpus", f"alertmanager {ntfy.url}"):
        (node.dir / "targets").write_text(line)
        assert notify_test() == 1

"""The push through a gateway that hides outages, into a real VictoriaMetrics and a real Prometheus 3."""

import contextlib
import math
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from backends import push_to, query
from gateway import Gateway, Prometheus3, forward, samples
from harness import Node, VictoriaMetrics, eventually

OUTAGES = [(status, "no") for status in (400, 401, 403, 404, 429, 500, 502, 503)] + [(200, "<h1>Sign in</h1>")]
# More than it takes to suspect the points of a server error.
REFUSALS_PER_OUTAGE = {400: 24, 500: 24}


@pytest.fixture(scope="module", params=[VictoriaMetrics, Prometheus3])
def backend(request):
    with request.param() as made:
        made.start()
        yield made


@contextlib.contextmanager
def node_behind_gateway(host, reply):
    with Node() as node, Gateway(reply) as gateway:
        push_to(node, gateway, "1s")
        node.env.update(
            GPULORE_HOST_NAME=host,
            GPULORE_INTERVAL="500ms",
            OTEL_METRIC_EXPORT_INTERVAL="100",
            OTEL_EXPORTER_OTLP_COMPRESSION="none",
            OTEL_RESOURCE_ATTRIBUTES="k8s.cluster.name=lab",
        )
        node.serve()
        yield node, gateway


def await_every_step(node, backend, start):
    """Waits until the backend has a point for each step that the node has recorded since `start`."""
    end = math.ceil(time.time()) + 1
    eventually(lambda: time.time() - node.ask("status")["export_lag_seconds"] > end, within=90)
    (own,) = node.ask("history", metrics="power_draw_watts", start=start, end=end, step="1s")["series"]
    recorded = {start + 1 + step for step, watts in enumerate(own["mean"]) if watts is not None}
    assert len(recorded) >= 3
    power = f'{{__name__=~"hw_power(_watts)?", host_name="{node.env["GPULORE_HOST_NAME"]}"}}[10m]'

    def arrived():
        assert recorded <= {at for row in query(backend, power, time=end) for at, _ in row["values"]}
        return True

    eventually(arrived)


def test_no_outage_costs_a_point(backend):
    def live_through(outage):
        refusals = [outage] * REFUSALS_PER_OUTAGE.get(outage[0], 10)
        start = math.floor(time.time())

        def reply(body):
            return refusals.pop() if refusals else forward(backend, body)

        with node_behind_gateway(f"behind-{outage[0]}", reply) as (node, _):
            eventually(lambda: not refusals, within=90)
            await_every_step(node, backend, start)
            assert node.ask("status")["export_refused_points"] == 0, outage

    with ThreadPoolExecutor(len(OUTAGES)) as side_by_side:
        list(side_by_side.map(live_through, OUTAGES))


def test_points_that_are_sent_twice_take_no_new_ones_with_them(backend):
    start = math.floor(time.time())
    unacknowledged = set()

    def lose_the_acknowledgement(body):
        if forward(backend, body)[0] < 300:
            unacknowledged.update(at_ms for labels, at_ms, _ in samples(body) if labels["__name__"] == "hw_power")
        return 502, ""

    with node_behind_gateway("resending", lambda _: (503, "")) as (node, gateway):
        # Each start sends all that is not acknowledged in one request.
        for reply in [lose_the_acknowledgement, lambda body: forward(backend, body)]:
            later = time.time() + 5
            eventually(lambda later=later: time.time() > later)
            node.stop()
            gateway.reply = reply
            node.serve()
        await_every_step(node, backend, start)
        assert len(unacknowledged) > 1
        assert (node.ask("status")["export_refused_points"] > 0) == isinstance(backend, Prometheus3)

"""A gateway in front of a real backend, and a Prometheus 3 to put behind it."""

import functools
import http.server
import struct
import threading
from collections.abc import Callable, Iterable, Iterator

from harness import Sandbox, VictoriaMetrics, eventually, fetch, tool
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest
from opentelemetry.proto.common.v1.common_pb2 import KeyValue

PROTOBUF = {"Content-Type": "application/x-protobuf"}
Reply = tuple[int, str]
Labels = dict[str, str]
# With its points' milliseconds and values.
Series = tuple[Labels, list[tuple[int, float]]]


class Gateway(http.server.ThreadingHTTPServer):
    """It answers a request without points itself, as an OpenTelemetry Collector does. `reply` answers the others."""

    def __init__(self, reply: Callable[[bytes], Reply]) -> None:
        super().__init__(("127.0.0.1", 0), GatewayHandler)
        self.reply = reply
        self.otlp_url = f"http://127.0.0.1:{self.server_port}/v1/metrics"
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()

    def __exit__(self, *_: object) -> None:
        self.shutdown()
        self.server_close()


class GatewayHandler(http.server.BaseHTTPRequestHandler):
    server: Gateway

    def do_POST(self) -> None:
        body = self.rfile.read(int(self.headers["Content-Length"]))
        status, text = self.server.reply(body) if any(samples(body)) else (200, "")
        self.send_response(status)
        self.send_header("Content-Type", "text/html" if text.startswith("<") else "text/plain")
        self.send_header("Content-Length", str(len(text.encode())))
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *_: object) -> None:
        pass


class Prometheus3(Sandbox):
    """A real one, which takes no late points. Debian builds it without its OTLP receiver, so `forward` translates."""

    def start(self) -> None:
        (self.dir / "prometheus.yml").touch()
        self.spawn(
            tool("prometheus3"),
            f"--config.file={self.dir}/prometheus.yml",
            f"--storage.tsdb.path={self.dir}/data",
            f"--web.listen-address=127.0.0.1:{self.port}",
            "--web.enable-remote-write-receiver",
        )
        eventually(lambda: fetch(f"{self.url}/-/ready")[0] == 200)

    def flush(self) -> None:
        """What it has received is searchable at once."""


def forward(backend: VictoriaMetrics | Prometheus3, body: bytes) -> Reply:
    """Hands on one OTLP request as one request, and gives the backend's own answer."""
    if isinstance(backend, VictoriaMetrics):
        return fetch(backend.otlp_url, body, PROTOBUF)
    request = write_request((labels, [(at_ms, value)]) for labels, at_ms, value in samples(body))
    return fetch(f"{backend.url}/api/v1/write", request, PROTOBUF | {"Content-Encoding": "snappy"})


def labels_of(attributes: Iterable[KeyValue]) -> Labels:
    return {pair.key.replace(".", "_"): str(pair.value.ListFields()[0][1]) for pair in attributes}


def samples(otlp: bytes) -> Iterator[tuple[Labels, int, float]]:
    """Labels, milliseconds and value. Names get no units, but the resource becomes `target_info` as in Prometheus."""
    for of_resource in ExportMetricsServiceRequest.FromString(otlp).resource_metrics:
        resource = labels_of(of_resource.resource.attributes)
        target = {"job": resource.pop("service_name"), "instance": resource.pop("service_instance_id")}
        newest_ms = 0
        for metric in (metric for scope in of_resource.scope_metrics for metric in scope.metrics):
            for point in [*metric.gauge.data_points, *metric.sum.data_points]:
                at_ms = point.time_unix_nano // 1_000_000
                newest_ms = max(newest_ms, at_ms)
                name = {"__name__": metric.name.replace(".", "_")}
                yield name | target | labels_of(point.attributes), at_ms, point.as_double
        if resource and newest_ms:
            yield {"__name__": "target_info"} | target | resource, newest_ms, 1.0


def write_request(all_series: Iterable[Series]) -> bytes:
    """The body of a remote write."""

    @functools.cache
    def varint(number: int) -> bytes:
        return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)

    def field(number: int, content: bytes) -> bytes:
        return bytes([number << 3 | 2]) + varint(len(content)) + content

    def series(labels: Labels, points: list[tuple[int, float]]) -> bytes:
        pairs = (field(1, field(1, name.encode()) + field(2, text.encode())) for name, text in sorted(labels.items()))
        values = (field(2, b"\x09" + struct.pack("<d", value) + b"\x10" + varint(at_ms)) for at_ms, value in points)
        return field(1, b"".join(pairs) + b"".join(values))

    message = b"".join(series(*one) for one in all_series)
    # A snappy block of one literal.
    return varint(len(message)) + b"\xfc" + struct.pack("<I", len(message) - 1) + message

"""What dcgm-exporter would have shown of made-up GPUs, and a way to load that into a real backend."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping

from backends import Backend
from gateway import PROTOBUF, Labels, Series, write_request
from harness import fetch

# One scrape of one GPU: for each of its rows, the labels and the value of each field.
Scrape = list[tuple[Labels, Mapping[str, float]]]
INTERVAL = 30


def uuid(host: str, index: int) -> str:
    return f"GPU-{host.encode().hex()[-8:]:0>8}-0000-4000-8000-{index:012}"


def gpu(host: str, index: int, **more: str) -> Labels:
    """The labels of a whole GPU, as scraped with the exporter's own chart."""
    exporters = {"job": "dcgm-exporter", "instance": f"{host}:9400", "container": "exporter"}
    exporters |= {"pod": f"dcgm-exporter-{host}", "namespace": "gpu-operator"}
    own = {"gpu": str(index), "UUID": uuid(host, index), "modelName": "NVIDIA A100", "Hostname": host}
    return {name: value for name, value in (exporters | own | more).items() if value}


def pod(name: str) -> Labels:
    namespace, own = name.split("/")
    return {"exported_namespace": namespace, "exported_pod": own, "exported_container": "main"}


def fields(util: float, used: float, watts: float, **more: float) -> dict[str, float]:
    memory = {"DEV_FB_USED": used, "DEV_FB_FREE": 81_000 - used, "DEV_FB_RESERVED": 920}
    return {"DEV_GPU_UTIL": util, "DEV_POWER_USAGE": watts, "DEV_GPU_TEMP": 60, "DEV_SM_CLOCK": 1410} | memory | more


def series_of(scrapes: Iterable[tuple[float, Scrape]]) -> list[Series]:
    points: dict[tuple[str, tuple[tuple[str, str], ...]], list[tuple[int, float]]] = defaultdict(list)
    for at, rows in scrapes:
        for labels, values in rows:
            key = tuple(labels.items())
            for field, value in values.items():
                points[field, key].append((round(at * 1000), value))
    return [({"__name__": f"DCGM_FI_{field}"} | dict(labels), own) for (field, labels), own in points.items()]


def load(backend: Backend, series: list[Series]) -> None:
    headers = PROTOBUF | {"Content-Encoding": "snappy"}
    for first in range(0, len(series), 50):
        status, text = fetch(f"{backend.url}/api/v1/write", write_request(series[first : first + 50]), headers)
        if status != 204:
            raise AssertionError(text)


def story(gpus: Iterable[Callable[[int], Scrape]], began: float, seconds: int) -> list[Series]:
    """Each GPU is a function of the seconds since `began`."""
    return series_of((began + t, one(t)) for one in gpus for t in range(0, seconds + 1, INTERVAL))

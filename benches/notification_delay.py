"""How long after a GPU fails does a webhook hear of it, at the default interval?

python benches/notification_delay.py [RUNS]
"""

import http.server
import json
import queue
import statistics
import sys
import threading
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests" / "suite"))

from harness import Node, eventually

TARGET_SECONDS = 10
FAULTS: dict[str, dict[str, object]] = {
    "gpu_lost": {"gpu1.fail": 15},
    "xid": {"gpu1.xids": "48"},
    "ecc": {"gpu1.ecc_uncorrected": 1},
}
HEARD: queue.Queue[str] = queue.Queue()


class Webhook(http.server.BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        self.send_response_only(200)
        self.end_headers()
        HEARD.put(body["alerts"][0]["labels"]["kind"])


def delay(kind: str, webhook_port: int) -> float:
    with Node() as node:
        (node.dir / "targets").write_text(f"webhook http://127.0.0.1:{webhook_port}/")
        node.drive({"gpus": 8})
        node.serve("--notify-file", node.dir / "targets")
        eventually(lambda: node.ask("status")["ticks"] > 24)
        failed_at = time.monotonic()
        node.drive(FAULTS[kind])
        while HEARD.get(timeout=120) != kind:
            pass
        return time.monotonic() - failed_at


def main() -> int:
    runs = int(sys.argv[1]) if len(sys.argv) > 1 else 5
    server = http.server.HTTPServer(("127.0.0.1", 0), Webhook)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    slowest = 0.0
    for kind in FAULTS:
        delays = [delay(kind, server.server_port) for _ in range(runs)]
        print(f"{kind}: median {statistics.median(delays):.1f} s, slowest {max(delays):.1f} s", flush=True)
        slowest = max(slowest, *delays)
    return int(slowest > TARGET_SECONDS)


if __name__ == "__main__":
    sys.exit(main())

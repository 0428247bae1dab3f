"""A query frontend in front of a real backend, with the habits and limits that Thanos and Mimir document."""

import http.server
import json
import re
import threading
from collections.abc import Callable
from urllib.parse import parse_qsl, urlencode

from harness import fetch

LONGEST_SELECTOR_SECONDS = 32 * 86400
Reply = tuple[int, str]
Form = dict[str, str]


def refusal(status: int, why: str) -> Reply:
    return status, json.dumps({"status": "error", "errorType": "execution", "error": why})


class Frontend(http.server.ThreadingHTTPServer):
    """It aligns ranges to their step and refuses long selectors. `meddle` may replace the backend's reply."""

    def __init__(self, backend_url: str) -> None:
        super().__init__(("127.0.0.1", 0), Handler)
        self.backend_url = backend_url
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.meddle: Callable[[Form, Reply], Reply] = lambda _, reply: reply
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()

    def __exit__(self, *_: object) -> None:
        self.shutdown()
        self.server_close()


class Handler(http.server.BaseHTTPRequestHandler):
    server: Frontend

    def do_GET(self) -> None:
        path, _, query = self.path.partition("?")
        self.answer(dict(parse_qsl(query)), lambda: fetch(f"{self.server.backend_url}{path}?{query}"))

    def do_POST(self) -> None:
        form = dict(parse_qsl(self.rfile.read(int(self.headers["Content-Length"])).decode()))
        if self.path.endswith("query_range"):
            step = float(form["step"])
            form |= {edge: f"{float(form[edge]) // step * step:.3f}" for edge in ("start", "end")}
        self.answer(form, lambda: fetch(self.server.backend_url + self.path, urlencode(form).encode()))

    def answer(self, form: Form, forward: Callable[[], Reply]) -> None:
        longest = max((int(ms) / 1000 for ms in re.findall(r"\[(\d+)ms", form.get("query", ""))), default=0)
        if "step" not in form:
            longest += float(form.get("end", 0)) - float(form.get("start", 0))
        if longest > LONGEST_SELECTOR_SECONDS:
            status, text = refusal(422, "the query time range exceeds the limit (err-mimir-max-query-length)")
        else:
            status, text = self.server.meddle(form, forward())
        self.send_response(status)
        self.send_header("Content-Length", str(len(text.encode())))
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *_: object) -> None:
        pass

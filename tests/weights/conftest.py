import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from distckpt.weights.fetch import schemes


@pytest.fixture(autouse=True)
def private_cache_and_schemes(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "torch-home"))
    monkeypatch.setattr(schemes, "_SCHEMES", dict(schemes._SCHEMES))


class Handler(BaseHTTPRequestHandler):
    """Serves `server.files`. Each of `server.faults` spoils one request: an HTTP status, or "cut"."""

    def do_GET(self, with_body=True):
        self.server.requests.append(self.path)
        self.server.login = self.headers["Authorization"]
        fault = self.server.faults.pop(0) if self.server.faults else None
        body = self.server.files.get(self.path.partition("?")[0])
        self.send_response(fault if isinstance(fault, int) else 404 if body is None else 200)
        body = body or b""
        self.send_header("Content-Length", str(len(body)))
        for name, value in self.server.headers(body).items():
            self.send_header(name, value)
        self.end_headers()
        if with_body:
            self.wfile.write(body[: len(body) // 2] if fault == "cut" else body)

    def do_HEAD(self):
        self.do_GET(with_body=False)

    def log_message(self, *args):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files, server.faults, server.requests, server.headers = {}, [], [], lambda body: {}
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()

"""An alert URL, which checks signatures with the Standard Webhooks library."""

import base64
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

from standardwebhooks import Webhook

SECRET = b"0123456789abcdef0123456789abcdef"
SECRET_TEXT = f"whsec_{base64.b64encode(SECRET).decode()}"


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["content-length"]))
        self.server.alerts.append(Webhook(self.server.secret).verify(body, dict(self.headers)))
        self.send_response(self.server.statuses.pop(0) if self.server.statuses else 204)
        self.end_headers()

    def log_message(self, *_):
        pass


@contextmanager
def running_receiver():
    with HTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.url, server.alerts, server.statuses = f"http://127.0.0.1:{server.server_port}/?token=1", [], []
        server.secret = SECRET_TEXT
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()

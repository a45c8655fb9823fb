"""What a start says of a model on the hub that cannot be served. The hub is a stand-in on loopback."""

import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

COMMIT = "c" * 40
LOCATE = """
import sys
from engine import ModelError
from engine.models.families import locate_model
for model in sys.argv[1:]:
    try:
        locate_model(model)
    except ModelError as error:
        print(error)
"""


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def do_HEAD(self):
        self.server.paths.append(self.path)
        names = ("config.json", "model.safetensors", "modeling.py")
        content = {"model_type": "own"}
        if "/tree/" in self.path:
            content = [{"type": "file", "path": name, "size": 21, "oid": COMMIT} for name in names]
        elif self.path.startswith("/api/"):
            content = {"id": "team/model", "sha": COMMIT, "siblings": [{"rfilename": name} for name in names]}
        is_refused = self.path.startswith("/team/gated/resolve")
        self.send_response(401 if is_refused else 200)
        headers = {"x-error-code": "GatedRepo"} if is_refused else {"x-repo-commit": COMMIT, "etag": "e"}
        for header in (headers | {"content-length": len(body := json.dumps(content).encode())}).items():
            self.send_header(*header)
        self.end_headers()
        return body

    def log_message(self, *_):
        pass


def test_it_is_refused_in_one_line_before_any_weights_or_code_are_fetched(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as hub:
        hub.paths = []
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        environment = {name: value for name, value in os.environ.items() if "PROXY" not in name.upper()}
        environment |= {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": str(tmp_path)}
        command = [sys.executable, "-c", LOCATE, "team/gated", "team/own"]
        result = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
        hub.shutdown()
    gated, unsupported = result.stdout.splitlines()
    assert gated == "team/gated is gated: accept its terms on the hub and set HF_TOKEN"
    assert unsupported.startswith("model_type 'own' is not supported")
    assert {path.rpartition("/")[2] for path in hub.paths if "/resolve/" in path} == {"config.json"}

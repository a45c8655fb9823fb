"""A stand-in for the hub on loopback, which serves files by name and lists none."""

import hashlib
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from huggingface_hub import constants

OLD, NEW = "a" * 40, "b" * 40


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def do_HEAD(self):
        hub = self.server
        repository, _, rest = self.path.partition("/resolve/")
        revision, _, name = rest.partition("/")
        hub.asked.append(name or self.path)
        commit = hub.refs.get(revision, revision)
        body = hub.commits.get(commit, {}).get(name) if repository == "/team/model" else None
        if repository == "/team/gated":
            status, headers = 401, {"x-error-code": "GatedRepo"}
        elif name in hub.refused:
            status, headers = 403, {}
        elif body is None:
            status, headers = 404, hub.missing
        else:
            status, headers = 200, {"x-repo-commit": commit, "etag": hashlib.sha256(body).hexdigest()}
        self.send_response(status)
        for header in (headers | {"content-length": len(body or b"")}).items():
            self.send_header(*header)
        self.end_headers()
        hub.refs |= hub.moves_after.pop(name, {})
        return body or b""

    def log_message(self, *_):
        pass


@contextmanager
def running_hub(cache, monkeypatch):
    """It has `team/model`, whose files are in its `commits`. This process and those that it starts use it."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as hub:
        hub.commits, hub.refs, hub.moves_after = {}, {"main": NEW, "v1": OLD}, {}
        hub.asked, hub.refused, hub.missing = [], set(), {}
        threading.Thread(target=hub.serve_forever, args=[0.01], daemon=True).start()
        url = f"http://127.0.0.1:{hub.server_port}"
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        hub.environment = {
            "HF_ENDPOINT": url,
            "HF_HUB_CACHE": str(cache),
            "HF_HUB_OFFLINE": "0",
            "no_proxy": "127.0.0.1",
        }
        for variable in hub.environment.items():
            monkeypatch.setenv(*variable)
        yield hub
        hub.shutdown()


def files_in(folder):
    return {str(one.relative_to(folder)): one.read_bytes() for one in folder.rglob("*") if one.is_file()}


def weights_asked_of(hub):
    return [name for name in hub.asked if name.endswith(".safetensors")]

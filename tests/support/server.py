"""A real `saltgate serve`, and clients for it."""

import json
import os
import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import httpx
import openai
import psutil

from harness.programs import wait_for

SALTGATE = Path(sys.executable).with_name("saltgate")
MODEL = "test/tiny"
RATES = {"input": "1", "output": "5", "cache_read": "0.10", "cache_write": {"5m": "1.25", "1h": "2"}}


def bearer(key):
    return {"authorization": f"Bearer {key}"}


@dataclass
class Tenant:
    id: str
    key_id: str
    secret: str
    server: "Server"

    def __post_init__(self):
        self.sdk = openai.OpenAI(
            base_url=f"{self.server.url}/v1",
            api_key=self.secret,
            max_retries=0,
            _strict_response_validation=True,
        )

    def post(self, path, **options):
        options["headers"] = bearer(self.secret) | options.get("headers", {})
        return self.server.http.post(f"/v1{path}", **options)

    def chat(self, **fields):
        body = {"model": MODEL, "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 4}
        return self.post("/chat/completions", json=body | fields)

    def complete(self, **fields):
        return self.post("/completions", json={"model": MODEL, "prompt": "Hi", "max_tokens": 4} | fields)

    def records(self):
        return self.server.admin("GET", "/requests", params={"tenant_id": self.id, "limit": 1000}).json()[
            "data"
        ]


class Server:
    def __init__(self, folder, *arguments, env=None, program=SALTGATE, admin_key=None):
        self._log = folder / f"server-{len(list(folder.glob('server-*.log')))}.log"
        command = [program, "serve", "--port", "0", "--data-dir", folder / "data", *map(str, arguments)]
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                command,
                cwd=folder,
                env=os.environ | (env or {}),
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        try:
            wait_for(lambda: "  curl " in self.output or self.process.poll() is not None, seconds=300)
            assert self.process.poll() is None, self.output
        except BaseException:
            self.process.kill()
            raise
        self.url = self.printed(r"ready at (\S+)")
        self.admin_key = admin_key or self.printed(r"Admin key: +(\S+)")
        self.http = httpx.Client(base_url=self.url, timeout=60, trust_env=False)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.http.close()
        self.process.terminate()
        try:
            self.process.wait(30)
        finally:
            self.process.kill()

    @property
    def output(self):
        return self._log.read_text()

    def printed(self, pattern):
        found = re.search(pattern, self.output)
        return found and found[1]

    def logged(self, event):
        lines = (json.loads(line) for line in self.output.split("\n")[:-1] if line.startswith("{"))
        return [line for line in lines if line["event"] == event]

    def child(self, command_part):
        children = psutil.Process(self.process.pid).children()
        [found] = [child for child in children if command_part in " ".join(child.cmdline())]
        return found

    def admin(self, method, path, **options):
        return self.http.request(method, f"/admin/v1{path}", headers=bearer(self.admin_key), **options)

    def create(self, path, **body):
        response = self.admin("POST", path, json=body)
        assert response.status_code == 201, response.text
        return response.json()

    def new_tenant(self, *, rates=RATES, **fields):
        tenant = self.create("/tenants", **{"name": "Acme"} | fields)
        key = self.create(f"/tenants/{tenant['id']}/keys", name="test")
        if rates:
            self.create(
                "/prices", model=MODEL, tenant_id=tenant["id"], per_million=rates, min_cache_tokens=16
            )
        return Tenant(tenant["id"], key["id"], key["secret"], self)


def serve_tiny(folder, model, *arguments, **options):
    return Server(
        folder, "--model", model, "--served-model-name", MODEL, "--threads", 1, *arguments, **options
    )

"""A real `saltgate serve`, and clients for it. An SDK is slow to import, so each is when first used."""

import json
import os
import re
import ssl
import subprocess
import sys
import uuid
from contextlib import closing, contextmanager
from dataclasses import dataclass
from decimal import Decimal
from functools import cached_property
from http.client import HTTPConnection
from pathlib import Path

import httpx
import psutil
from prometheus_client.parser import text_string_to_metric_families

from harness.programs import wait_for
from saltgate.engine.cache.files import CachePartition

SALTGATE = Path(sys.executable).with_name("saltgate")
MODEL = "test/tiny"
RATES = {"input": "1", "output": "5", "cache_read": "0.10", "cache_write": {"5m": "1.25", "1h": "2"}}


def bearer(key):
    return {"authorization": f"Bearer {key}"}


def code_of(response):
    return response.status_code, response.json()["error"]["code"]


def events_of(text):
    return [json.loads(line[6:]) for line in text.split("\n") if line.startswith("data: {")]


def _command_of(process):
    try:
        return process.cmdline()
    except psutil.NoSuchProcess:  # it has just ended
        return []


@dataclass
class Tenant:
    id: str
    key_id: str
    secret: str
    server: "Server"

    @cached_property
    def sdk(self):
        import openai

        return openai.OpenAI(
            base_url=f"{self.server.url}/v1",
            admin_api_key=self.secret,
            **self._sdk_options(openai),
        )

    @cached_property
    def anthropic(self):
        import anthropic

        return anthropic.Anthropic(base_url=self.server.url, **self._sdk_options(anthropic))

    def bedrock(self, monkeypatch):
        import boto3
        import botocore.config

        monkeypatch.setenv("AWS_BEARER_TOKEN_BEDROCK", self.secret)  # it takes a key in no other way
        config = botocore.config.Config(retries={"total_max_attempts": 1}, proxies={})
        address = {"endpoint_url": self.server.url, "verify": self.server.certificate}
        return boto3.client("bedrock-runtime", "us-east-1", **address, config=config)

    def _sdk_options(self, sdk):
        http = sdk.DefaultHttpxClient(verify=self.server.trust, trust_env=False)
        return {
            "api_key": self.secret,
            "max_retries": 0,
            "http_client": http,
            "_strict_response_validation": True,
        }

    def post(self, path, **options):
        options["headers"] = bearer(self.secret) | options.get("headers", {})
        return self.server.http.post(f"/v1{path}", **options)

    def get(self, path, **params):
        return self.server.http.get(f"/v1{path}", headers=bearer(self.secret), params=params)

    def stream(self, path="/completions", headers=None, **fields):
        body = {"model": MODEL, "stream": True} | ({} if "messages" in fields else {"prompt": "Hi"}) | fields
        return self.server.http.stream(
            "POST", f"/v1{path}", json=body, headers=bearer(self.secret) | (headers or {})
        )

    @contextmanager
    def abandoning(self, body):
        """Sends a request to complete, and hangs up at the end of the block with nothing read."""
        address = self.server.http.base_url
        with closing(HTTPConnection(address.host, address.port)) as connection:
            connection.request("POST", "/v1/completions", json.dumps(body), bearer(self.secret))
            yield

    def cost_of_a_stream_that_loses(self, *processes):
        """Kills the processes once a very long stream has begun, which must then end with an error."""
        with self.stream(n=64, max_tokens=480, ignore_eos=True) as response:
            next(parts := response.iter_text())
            for process in processes:
                process.kill()
            assert '"error"' in "".join(parts)
        [failed] = [one for one in self.records() if one["status"] != "completed"]
        return Decimal(failed["cost"])

    def with_new_key(self, **fields):
        key = self.server.create(f"/tenants/{self.id}/keys", **fields)
        return Tenant(self.id, key["id"], key["secret"], self.server)

    def credit(self, amount):
        self.server.create(f"/tenants/{self.id}/credits", amount=amount, reference=uuid.uuid4().hex)

    def balance(self):
        return self.server.admin("GET", f"/tenants/{self.id}").json()["balance"]

    def chat(self, headers=None, **fields):
        body = {"model": MODEL, "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 4}
        return self.post("/chat/completions", json=body | fields, headers=headers or {})

    def complete(self, headers=None, **fields):
        body = {"model": MODEL, "prompt": "Hi", "max_tokens": 4}
        return self.post("/completions", json=body | fields, headers=headers or {})

    def records(self):
        return self.server.admin("GET", "/requests", params={"tenant_id": self.id, "limit": 1000}).json()[
            "data"
        ]


class Server:
    def __init__(
        self, folder, *arguments, env=None, program=SALTGATE, admin_key=None, until="  curl ", tls=None
    ):
        """`tls` is a certificate and its key."""
        arguments += ("--tls-cert", tls[0], "--tls-key", tls[1]) if tls else ()
        self.certificate = tls and str(tls[0])
        self.trust = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        if tls:
            self.trust.load_verify_locations(self.certificate)
        self._folder = folder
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
            wait_for(lambda: self._has_printed(until) or self.process.poll() is not None, seconds=300)
            assert self.process.poll() is None, self.output
        except BaseException:
            self.process.kill()
            raise
        self.store_options = ["--data-dir", str(folder / "data")]
        if "--database-url" in arguments:
            self.store_options += arguments[arguments.index("--database-url") :][:2]
        self.url = self.printed(r"(?:ready|listening) at ([^\s,]+)")
        self.admin_key = admin_key or self.secret(r"Admin key: +(\S+)")
        self.http = httpx.Client(base_url=self.url, timeout=60, trust_env=False, verify=self.trust)

    def _has_printed(self, text):
        assert self.output.count("\nTraceback") < 3, self.output  # a worker that cannot start is restarted
        return text in self.output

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

    def secret(self, pattern):
        """The last match among the secrets that starts in this folder have written."""
        file = self._folder / "data/first-start.txt"
        found = re.findall(pattern, file.read_text()) if file.exists() else []
        return found[-1] if found else None

    def logged(self, event):
        lines = (json.loads(line) for line in self.output.split("\n")[:-1] if line.startswith("{"))
        return [line for line in lines if line["event"] == event]

    def children(self, command_part):
        children = psutil.Process(self.process.pid).children()
        return [child for child in children if command_part in " ".join(_command_of(child))]

    def child(self, command_part):
        [found] = self.children(command_part)
        return found

    def block_files(self, tenant):
        owners = self._folder.glob(f"data/cache/*/*/*/{CachePartition.of(tenant.id, 0).owner_hash}.*")
        try:
            return [path for owner in owners for path in owner.glob("*.kv")]
        except FileNotFoundError:  # a folder went while it was being listed
            return self.block_files(tenant)

    def is_ready(self):
        return self.http.get("/health/ready").status_code == 200

    def metrics(self, key=None):
        """By name and the values of its labels, which are in order of their names."""
        text = self.http.get("/metrics", headers=bearer(key) if key else {}).raise_for_status().text
        samples = (sample for family in text_string_to_metric_families(text) for sample in family.samples)
        return {(one.name, *(one.labels[name] for name in sorted(one.labels))): one.value for one in samples}

    def admin(self, method, path, **options):
        return self.http.request(method, f"/admin/v1{path}", headers=bearer(self.admin_key), **options)

    def create(self, path, **body):
        response = self.admin("POST", path, json=body)
        assert response.status_code == 201, response.text
        return response.json()

    def new_tenant(self, *, rates=RATES, credit=None, price=None, models=(MODEL,), **fields):
        """With `credit`, it is prepaid."""
        tenant = self.create(
            "/tenants", **{"name": "Acme", "billing": "prepaid" if credit else "postpaid"} | fields
        )
        key = self.create(f"/tenants/{tenant['id']}/keys", name="test")
        if credit:
            self.create(f"/tenants/{tenant['id']}/credits", amount=credit, reference="first")
        for model in models if rates else ():
            terms = {"min_cache_tokens": 16} | (price or {})
            self.create("/prices", model=model, tenant_id=tenant["id"], per_million=rates, **terms)
        return Tenant(tenant["id"], key["id"], key["secret"], self)


def serve_tiny(folder, model, *arguments, **options):
    return Server(
        folder, "--model", model, "--served-model-name", MODEL, "--threads", 1, *arguments, **options
    )


def serve_upstream(folder, upstream, *arguments, **options):
    return Server(folder, "--upstream", f"{MODEL}={upstream.url}", *arguments, **options)

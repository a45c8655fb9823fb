"""An upstream on loopback that speaks as vLLM does, and follows a script."""

import gzip
import json
import threading
import time
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from harness.programs import wait_for


@dataclass
class Call:
    path: str
    headers: dict
    body: dict
    sent: int = 0
    ended: threading.Event = field(default_factory=threading.Event)

    def usage(self, output, **more):
        prompt = self.body.get("prompt") or self.body["messages"][0]["content"]
        return {"prompt_tokens": len(prompt), "completion_tokens": output, **more}

    def piece(self, text, finish_reason=None, index=0, **more):
        content = {"delta": {"content": text}} if "messages" in self.body else {"text": text}
        return {"choices": [{"index": index, **content, "finish_reason": finish_reason, **more}]}


@dataclass
class Whole:
    status: int
    body: object
    is_compressed: bool = False
    headers: dict = field(default_factory=dict)


def listing(owner, **fields):
    return Whole(200, {"data": [{"id": "remote/name", "owned_by": owner, **fields}]})


class Unframed(bytes):
    """Bytes that go into a stream outside its chunks."""


def like_vllm(call, *, running_usage=True, text="a", tokens_an_event=1, pause=0.0):
    """A prompt has a token for each character, and a reply goes on until `max_tokens`."""
    total, choices = call.body.get("max_tokens", 10**6), call.body.get("n", 1)
    for tokens in range(tokens_an_event, total + 1, tokens_an_event):
        for index in range(choices):
            usage = {"usage": call.usage(tokens)} if running_usage else {}
            yield call.piece(text * tokens_an_event, "length" if tokens == total else None, index) | usage
        time.sleep(pause)
    yield {"choices": [], "usage": call.usage(total * choices)}


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    _has_answered = False

    def do_GET(self):
        self.server.answering.wait(60)
        self._send_whole(self.server.models)

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        if self.server.drops_kept_connections and self._has_answered:
            self.close_connection = True
            return
        self._has_answered = True
        call, is_probe = Call(self.path, dict(self.headers), body), "x-saltgate-probe" in self.headers
        (self.server.probes if is_probe else self.server.calls).append(call)
        try:
            answer = (self.server.probe_script if is_probe else self.server.script)(call)
            self._send_whole(answer) if isinstance(answer, Whole) else self._send_stream(call, answer)
        except OSError:
            self.close_connection = True
        finally:
            call.ended.set()

    def _send_whole(self, answer):
        data = json.dumps(answer.body).encode()
        self.send_response(answer.status)
        for header in answer.headers.items():
            self.send_header(*header)
        if answer.is_compressed:
            data = gzip.compress(data)
            self.send_header("content-encoding", "gzip")
        self.send_header("content-type", "application/json")
        self.send_header("content-length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    def _send_stream(self, call, events):
        """An event is JSON, or bytes to send as they are."""
        chunked = self.server.chunked
        self.send_response(200)
        self.send_header("content-type", "text/event-stream")
        self.send_header("set-cookie", "a=" + "b" * 9000)  # as a proxy may, past aiohttp's usual limit
        self.send_header(*(("transfer-encoding", "chunked") if chunked else ("connection", "close")))
        self.end_headers()

        def write(data):
            self.wfile.write(b"%x\r\n%s\r\n" % (len(data), data) if chunked else data)

        for event in events:
            if isinstance(event, Unframed):
                self.wfile.write(event)
                continue
            write(event if isinstance(event, bytes) else b"data: %s\n\n" % json.dumps(event).encode())
            call.sent += 1
        write(b"data: [DONE]\n\n")
        write(b"")

    def log_message(self, *_):
        pass


class Upstream(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.reset()

    def reset(self):
        self.script, self.calls, self.chunked = like_vllm, [], True
        self.probe_script, self.probes, self.drops_kept_connections = like_vllm, [], False
        self.models = listing("vllm", max_model_len=4096)
        self.answering = threading.Event()  # a list of models waits for it
        self.answering.set()

    def hold_replies(self):
        """From now on a reply sends its first token, and the rest once the returned event is set."""
        release = threading.Event()

        def script(call):
            events = like_vllm(call)
            yield next(events)
            release.wait(60)
            yield from events

        self.script = script
        return release

    def handle_error(self, *_):
        pass  # connections that the gateway cut


@contextmanager
def running_upstream(tls=None):
    with Upstream() as upstream:
        if tls:
            upstream.socket = tls.wrap_socket(upstream.socket, server_side=True)
            upstream.url = upstream.url.replace("http:", "https:")
        threading.Thread(target=upstream.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield upstream
        finally:
            upstream.shutdown()


def billed(tenant):
    """The tenant's one record: its status, uncached, read and output tokens, and if those are estimates."""
    [record] = wait_for(tenant.records)
    tokens = record["tokens"]
    return record["status"], tokens["uncached"], tokens["cache_read"], tokens["output"], record["estimated"]

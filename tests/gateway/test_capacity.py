"""What one tenant, or a stranger, can make a worker spend."""

import asyncio
import json
import resource
import select
import socket
import struct
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path
from urllib.parse import urlsplit

import httpx
import pytest

from harness.network import is_in_own_network
from harness.programs import free_port, wait_for
from saltgate.gateway.errors import ApiError
from saltgate.gateway.fairness.queues import WorkQueues
from saltgate.gateway.fairness.requester import Requester
from saltgate.gateway.http.capacity import Capacity, Slot
from saltgate.gateway.http.connections import Connection
from tests.support.console import Visitor, new_user
from tests.support.server import MODEL, bearer, code_of, serve_upstream
from tests.support.upstream import like_vllm

MIB = 2**20
ROUTES = ["/v1/chat/completions", "/v1/messages", "/v1/responses", f"/model/{MODEL}/converse"]
H2_PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + b"\0\0\0\4\0\0\0\0\0"


@pytest.fixture(scope="module")
def gateway(tmp_path_factory, _upstream):
    with serve_upstream(tmp_path_factory.mktemp("gateway"), _upstream, "--max-requests", 64) as server:
        yield server
        assert "Traceback" not in server.output


@pytest.fixture(scope="module")
def impatient(tmp_path_factory, _upstream):
    folder = tmp_path_factory.mktemp("impatient")
    with serve_upstream(folder, _upstream, "--client-timeout-seconds", 1) as server:
        yield server
        assert "Traceback" not in server.output


@pytest.fixture
def connect(upstream):
    with ExitStack() as stack:

        def open_connection(server, sent=b"", *, reads_little=False):
            connection = stack.enter_context(socket.socket())
            if reads_little:
                connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
            connection.settimeout(30)
            connection.connect(("127.0.0.1", urlsplit(server.url).port))
            with suppress(ConnectionError):  # it may be refused midway
                connection.sendall(sent)
            return connection

        yield open_connection


def head(path, length=0, method="POST", **headers):
    lines = [f"{method} {path} HTTP/1.1", "host: x", f"content-length: {length}"]
    lines += [f"{name.replace('_', '-')}: {value}" for name, value in headers.items()]
    return "\r\n".join([*lines, "", ""]).encode()


def status_of(connection):
    return int(connection.recv(4096).split()[1])


def bytes_under_way(server):
    """In the kernel's queues of the server's connections, both ways."""
    port = f":{urlsplit(server.url).port:04X}"
    rows = [line.split() for line in Path("/proc/net/tcp").read_text().splitlines()[1:]]
    own = [row[4] for row in rows if row[1].endswith(port) or row[2].endswith(port)]
    return sum(int(queue, 16) for queues in own for queue in queues.split(":"))


def is_open(connection):
    established = 1
    return struct.unpack("B", connection.getsockopt(socket.SOL_TCP, socket.TCP_INFO, 1)) == (established,)


def test_stalled_bodies_fill_only_their_own_tenants_share(gateway, connect):
    hostile, other = gateway.new_tenant(billing="prepaid"), gateway.new_tenant()
    for index in range(20):
        connect(gateway, head(ROUTES[index % 4], 16 * MIB, **bearer(hostile.secret)) + b" " * (16 * MIB - 6))
    large = {"messages": [{"role": "user", "content": "a" * 15 * MIB}]}
    assert code_of(hostile.chat(**large)) == (503, "overloaded")
    assert [other.chat().status_code, other.chat(**large).status_code] == [200, 200]
    assert other.get("/account").status_code == 200


def test_several_tenants_that_take_all_they_can_leave_room_for_the_next(gateway, connect):
    for hostile in [gateway.new_tenant() for _ in range(4)]:
        for _ in range(64):
            connect(gateway, head(ROUTES[0], 9, **bearer(hostile.secret)))
        wait_for(lambda hostile=hostile: hostile.get("/models").status_code == 503)
    assert gateway.new_tenant().chat().status_code == 200
    assert gateway.is_ready()


@pytest.mark.parametrize("path", ["/console/sign-in", "/console/join/x"])
def test_a_stranger_may_send_only_a_small_form(gateway, connect, path):
    form = {"content_type": "application/x-www-form-urlencoded"}
    assert status_of(connect(gateway, head(path, 4 * MIB, **form))) == 413
    chunked = head(path, transfer_encoding="chunked", **form).replace(b"content-length: 0\r\n", b"")
    assert status_of(connect(gateway, chunked + b"8000\r\n" + b"a" * 0x8000 + b"\r\n")) == 413
    assert status_of(connect(gateway, head("/console/prices/import", 4 * MIB, **form))) == 403
    assert status_of(connect(gateway, head("/health/live", method="GET", cookie="a" * 40_000))) == 431


def test_strangers_at_their_address_keep_no_signed_in_user_out(gateway, connect):
    users = new_user(gateway), new_user(gateway, tenant_id=gateway.new_tenant().id)
    for _ in range(700):
        connect(gateway, head("/console/sign-in", 99, content_type="application/x-www-form-urlencoded"))
    wait_for(lambda: Visitor(gateway).get("/sign-in").status == 503)
    assert [user.get("/account").status for user in users] == [200, 200]


def test_answers_that_are_not_read_fill_their_tenants_share(gateway, connect, upstream):
    def long_reply(call):
        for event in like_vllm(call):
            for choice in event["choices"]:
                choice["text"] = "a" * 1_000_000
            yield event

    tenant, upstream.script = gateway.new_tenant(), long_reply
    body = json.dumps({"model": MODEL, "prompt": "Hi", "max_tokens": 16}).encode()
    assert len(tenant.post("/completions", content=body, headers={"idempotency-key": "k"}).content) > 12 * MIB
    replay = head("/v1/completions", len(body), idempotency_key="k", **bearer(tenant.secret)) + body
    for _ in range(10):  # which leaves 8 MiB of its share
        connect(gateway, head(ROUTES[0], 16 * MIB, **bearer(tenant.secret)) + b" " * (16 * MIB - 6))
    wait_for(lambda: not bytes_under_way(gateway))  # or the answer could take the room of the last body
    assert status_of(connect(gateway, replay, reads_little=True)) == 200
    wait_for(lambda: tenant.get("/models").status_code == 503)
    assert gateway.new_tenant().chat().status_code == 200


async def test_answers_past_a_share_leave_the_others_theirs():
    capacity, unread = Capacity(WorkQueues(), 64, 30), asyncio.Event()
    answer = {"type": "http.response.body", "body": bytes(64 * MIB)}

    async def request(tenant_id):
        requester = Requester(capacity.queues, "", None)
        with Slot(capacity, Connection(""), requester, {"state": {}}, None, lambda _: unread.wait()) as slot:
            await slot.assign(tenant_id)
            await asyncio.sleep(0)
            await slot.send(answer)

    def start(tenant_id):
        return asyncio.create_task(request(tenant_id))

    running = [start("loud") for _ in range(9)]
    await asyncio.sleep(0.01)
    assert capacity.of_tenants.bytes.has_room("quiet", 16 * MIB)
    with pytest.raises(ApiError, match="all the requests"):
        await start("loud")
    unread.set()
    await asyncio.gather(*running)
    await start("loud")


async def test_copies_of_an_input_count_once_toward_a_share_until_the_request_ends():
    capacity = Capacity(WorkQueues(), 64, 30)
    requester, pool = Requester(capacity.queues, "", None), capacity.of_tenants.bytes
    room = pool.room("loud")
    with Slot(capacity, Connection(""), requester, {"state": {}}, None, None) as slot:
        await slot.assign("loud")
        for _ in range(2):
            requester.hold_copies(100 * MIB)
        with pytest.raises(ApiError, match="all the requests"):
            requester.hold_copies(200 * MIB)
    requester.hold_copies(200 * MIB)
    assert pool.room("loud") == room


def test_a_key_or_session_that_ends_before_the_last_byte_is_refused(gateway, connect, upstream):
    tenant, user = gateway.new_tenant(), new_user(gateway)
    rotated = tenant.with_new_key(name="rotated")
    body = json.dumps({"model": MODEL, "max_tokens": 1, "messages": [{"role": "user", "content": "Hi"}]})
    paths = [*ROUTES, "/v1/messages/count_tokens", "/v1/batches", "/v1/account/top-ups"]
    sending = [(path, key) for key in (tenant.secret, rotated.secret) for path in paths]
    waiting = [
        connect(gateway, head(path, len(body) + 1, **bearer(key)) + body.encode()) for path, key in sending
    ]
    form = f"csrf={user.get('/account').fields['csrf']}&name=Late&currency=USD&billing=postpaid&".encode()
    cookies = "; ".join(f"{name}={value}" for name, value in user.http.cookies.items())
    kind = "application/x-www-form-urlencoded"
    late = connect(
        gateway, head("/console/tenants/new", len(form) + 1, cookie=cookies, content_type=kind) + form
    )
    assert tenant.chat().status_code == 200

    gateway.admin("DELETE", f"/keys/{tenant.key_id}")
    gateway.admin("POST", f"/keys/{rotated.key_id}/rotate", json={"overlap_seconds": 0})
    user.send("/sign-out", user.get("/account"))
    for connection in (*waiting, late):
        connection.sendall(b" ")
    assert list(map(status_of, waiting)) == [403 if "/model/" in path else 401 for path, _ in sending]
    assert (status_of(late), len(upstream.calls)) == (403, 1)


def test_bodies_headers_and_silent_connections_have_deadlines(impatient, connect):
    tenant = impatient.new_tenant()
    silent = [connect(impatient, sent) for sent in (b"", b"P", b"GET / HTTP/1.1\r\nhost", H2_PREFACE)]
    upload = {"content_type": "multipart/form-data; boundary=b"}
    bodies = [
        connect(impatient, head(path, 999, **bearer(tenant.secret), **upload) + b"--b")
        for path in (*ROUTES, "/v1/files", "/console/sign-in")
    ]
    assert list(map(status_of, bodies)) == [408] * len(bodies)
    wait_for(lambda: not any(map(is_open, silent)))

    trickle = connect(impatient, head(ROUTES[0], 999, **bearer(tenant.secret)))
    with suppress(ConnectionError):
        for _ in range(10):
            time.sleep(0.2)
            trickle.sendall(b" ")
    assert status_of(trickle) == 408


def test_a_reader_that_stalls_is_dropped_and_a_slow_reply_is_not(impatient, connect, upstream):
    release = upstream.hold_replies()
    with ThreadPoolExecutor(1) as pool:
        slow = pool.submit(impatient.new_tenant().chat)
        wait_for(lambda: upstream.calls)
        script = head("/console/static/plotly.min.js", method="GET")
        stalled = connect(impatient, 9 * script, reads_little=True)
        assert status_of(stalled) == 200
        wait_for(lambda: not is_open(stalled))
        release.set()
        assert slow.result().status_code == 200


def test_idle_connections_give_way_to_a_tenants(gateway, connect):
    tenant, worker = gateway.new_tenant(), gateway.child("spawn_main")
    kept = connect(gateway, head("/v1/models", method="GET", **bearer(tenant.secret)))
    assert status_of(kept) == 200
    limits = worker.rlimit(files := resource.RLIMIT_NOFILE)
    worker.rlimit(files, (400, limits[1]))
    try:
        silent = [connect(gateway) for _ in range(340)]
        wait_for(lambda: sum(map(is_open, silent)) <= 300, seconds=10)
        assert (is_open(kept), is_open(silent[-1]), tenant.chat().status_code) == (True, True, 200)
    finally:
        worker.rlimit(files, limits)


def test_a_forms_fields_are_small_and_only_its_file_is_large(gateway):
    tenant, line = gateway.new_tenant(), b"{}\n" * 100_000
    refused = tenant.post(
        "/files", data={"purpose": "batch", "note": "a" * 2000}, files={"file": ("a", line)}
    )
    assert (code_of(refused), refused.json()["error"]["param"]) == ((400, "invalid_value"), "note")
    twice = tenant.post("/files", data={"purpose": "batch"}, files=[("file", ("a", line))] * 2)
    assert code_of(twice) == (400, "invalid_value")
    cut = tenant.post(
        "/files", content=b"--b\r\n", headers={"content-type": "multipart/form-data; boundary=b"}
    )
    assert code_of(cut) == (400, "invalid_value")
    stored = tenant.post("/files", data={"purpose": "batch"}, files={"file": ("a", line)}).json()
    assert tenant.get(f"/files/{stored['id']}/content").content == line


def test_metrics_are_not_for_strangers(gateway, tmp_path, upstream):
    assert gateway.http.get("/metrics").status_code == 200  # only this machine can reach it
    assert gateway.http.get("/metrics", headers={"x-forwarded-for": "192.0.2.1"}).status_code == 401
    port = free_port()
    with serve_upstream(tmp_path, upstream, "--trusted-proxy", "127.0.0.1", "--metrics-port", port) as server:
        tenant = server.new_tenant()
        tenant.chat()
        for headers in ({}, bearer(tenant.secret)):
            assert code_of(server.http.get("/metrics", headers=headers)) == (401, "invalid_api_key")
        assert server.metrics(server.admin_key)["saltgate_requests_total", MODEL, "completed"] == 1
        scraped = httpx.get(f"http://127.0.0.1:{port}/metrics", trust_env=False).text
        assert f'saltgate_requests_total{{model="{MODEL}",status="completed"}} 1.0' in scraped
        assert tenant.id not in scraped

        user = new_user(server, **{"x-forwarded-for": "1.1.1.1, 192.0.2.7"})
        assert "192.0.2.7" in user.get("/account").text
        guesses = [
            Visitor(server, user.email, **{"x-forwarded-for": f"[2001:db8::{n}]:{n}"}).sign_in("wrong").status
            for n in range(1, 7)
        ]
        assert guesses == [400] * 5 + [429]
        assert Visitor(server, user.email, **{"x-forwarded-for": "192.0.2.8"}).sign_in().status == 200


@pytest.mark.own_network
def test_metrics_need_a_key_on_a_public_address(tmp_path, upstream):
    if not is_in_own_network():
        pytest.skip("it would listen on this machine's real addresses")
    with serve_upstream(tmp_path, upstream, "--host", "0.0.0.0") as server:
        assert server.http.get("/metrics").status_code == 401
        assert server.http.get("/metrics", headers=bearer(server.admin_key)).status_code == 200


def test_token_counts_hold_up_no_other_tenant_and_no_bookkeeping(server, connect):
    hostile, other = server.new_tenant(billing="prepaid"), server.new_tenant()
    body = json.dumps({"model": MODEL, "messages": [{"role": "user", "content": "1234" * 60_000}]}).encode()
    request = head("/v1/messages/count_tokens", len(body), **bearer(hostile.secret)) + body
    counts = [connect(server, request) for _ in range(200)]
    assert select.select(counts, [], [], 60)[0]
    assert other.chat().status_code == 200
    assert other.anthropic.messages.count_tokens(model=MODEL, messages=[{"role": "user", "content": "Hi"}])
    assert server.create("/invoices", tenant_id=other.id)["status"] == "draft"
    assert server.metrics()
    assert len(select.select(counts, [], [], 0)[0]) < 100
    server.admin("DELETE", f"/keys/{hostile.key_id}")  # which ends those that still wait
    assert {status_of(one) for one in counts} == {200, 401}


def test_one_connection_takes_bodies_that_end_at_their_length_or_their_last_chunk(gateway, connect):
    key = f"Bearer {gateway.new_tenant().secret}"
    body = json.dumps({"model": MODEL, "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2})
    whole = head(ROUTES[0], len(body), authorization=key) + body.encode()
    # The chunks decide, though the first is as long as a length that is declared too.
    chunked = head(ROUTES[0], 9, authorization=key, transfer_encoding="chunked")
    chunked += f"9\r\n{body[:9]}\r\n{len(body) - 9:x}\r\n{body[9:]}\r\n0\r\n\r\n".encode()
    with connect(gateway, whole + whole + chunked).makefile("rb") as answers:
        assert answers.read().count(b"HTTP/1.1 200 OK") == 3

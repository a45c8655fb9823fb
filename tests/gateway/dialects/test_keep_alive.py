import threading
from concurrent.futures import ThreadPoolExecutor

from harness.programs import wait_for
from saltgate.gateway.dialects.shared import KEEP_ALIVE_SECONDS
from tests.support.dialects import DIALECTS, Ask
from tests.support.reciter import UPSTREAM
from tests.support.server import bearer
from tests.support.upstream import Whole, like_vllm

HI = [{"role": "user", "content": "Hi"}]
ROUTES = {
    "/v1/chat/completions": ({"messages": HI}, b": keep-alive"),
    "/v1/completions": ({"prompt": "Hi"}, b": keep-alive"),
    "/v1/responses": ({"input": "Hi"}, b": keep-alive"),
    "/v1/messages": ({"messages": HI, "max_tokens": 1}, b"event: ping"),
    f"/model/{UPSTREAM}/converse-stream": (
        {"messages": [{"role": "user", "content": [{"text": "Hi"}]}]},
        b"messageStart",
    ),
    f"/model/{UPSTREAM}/invoke-with-response-stream": ({"messages": HI, "max_tokens": 1}, b"ping"),
}


def test_a_stream_that_waits_for_its_first_token_has_bytes_and_each_sdk_reads_past_them(
    customer, upstream, monkeypatch
):
    first_token, waiting = threading.Event(), []

    def script(call):
        first_token.wait(60)
        return (
            like_vllm(call) if call.body.get("max_tokens") == 8 else Whole(400, {"message": "a late refusal"})
        )

    def read(path):
        (body, sign), received = ROUTES[path], b""
        body = body | {"model": UPSTREAM, "stream": True}
        with customer.server.http.stream(
            "POST", path, json=body, headers=bearer(customer.secret)
        ) as response:
            for piece in response.iter_bytes():
                if sign in (received := received + piece) and path not in waiting:
                    waiting.append(path)
        return response.status_code, b"a late refusal" in received

    upstream.script, clients = script, [dialect(customer, monkeypatch) for dialect in DIALECTS]
    with ThreadPoolExecutor(len(clients) + len(ROUTES)) as pool:
        answers = pool.map(lambda client: client.ask(Ask(model=UPSTREAM), stream=True).text, clients)
        wait_for(lambda: len(upstream.calls) == len(clients))
        endings = pool.map(read, ROUTES)
        wait_for(lambda: len(waiting) == len(ROUTES), 3 * KEEP_ALIVE_SECONDS)
        first_token.set()
        assert (list(answers), set(endings)) == (["a" * 8] * len(clients), {(200, True)})

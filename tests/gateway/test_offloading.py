from harness.programs import wait_for
from tests.support.server import MODEL, serve_tiny


def test_the_operator_sees_the_bytes_that_are_read_from_off_the_device(tmp_path, tiny_model):
    with serve_tiny(tmp_path, tiny_model, "--cpu-offload-gb", 0.00001) as server:
        assert server.new_tenant().chat().status_code == 200
        wait_for(lambda: server.metrics().get(("saltgate_offloaded_read_bytes", MODEL, ""), 0) > 10_000)

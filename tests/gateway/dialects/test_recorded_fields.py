from saltgate.gateway.dialects.anthropic.call import MessagesCall
from saltgate.gateway.dialects.retrieval.embeddings import EmbeddingCall


def test_an_upstream_gets_an_end_user_only_if_it_is_set_to():
    request = EmbeddingCall.parse({"model": "m", "input": "Hi", "user": "ann"}).to_request()
    assert request.attribution.end_user == "ann"
    assert request.omissions.fields_to_pass(()) == {}
    assert request.omissions.fields_to_pass({"user"}) == {"user": "ann"}
    assert request.omissions.ignored == []


def test_metadata_that_is_not_recorded_is_named():
    body = {"model": "m", "max_tokens": 1, "messages": [{"role": "user", "content": "Hi"}]}
    for metadata, end_user in (({"user_id": "{ann", "plan": "pro"}, "{ann"), ("ann", None)):
        request = MessagesCall.parse(body | {"metadata": metadata}).to_request("/v1/messages")
        assert request.attribution.end_user == end_user
        assert [one.param for one in request.omissions.ignored] == ["metadata"]

from functools import partial

from litestar import Router
from litestar.params import JSONBody

from saltgate.engine.text.chat import Json
from saltgate.gateway.dialects.retrieval.embeddings import EmbeddingCall
from saltgate.gateway.dialects.retrieval.fields import EncoderCall
from saltgate.gateway.dialects.retrieval.rerank import RerankCall
from saltgate.gateway.fairness.requester import in_thread_if_large
from saltgate.gateway.http.access import TenantRequest
from saltgate.gateway.http.dependencies import InjectedServices
from saltgate.gateway.http.direct import direct_post
from saltgate.gateway.http.origin import origin_of
from saltgate.gateway.http.replies import ReplyResponse
from saltgate.gateway.inference.request import InferenceRequest, Origin
from saltgate.gateway.services import Services


@direct_post("/v1/embeddings", EmbeddingCall)
async def create_embeddings(
    services: InjectedServices, request: TenantRequest, data: JSONBody[Json]
) -> ReplyResponse:
    """OpenAI's Embeddings. Each input is text or token ids."""
    return await _serve(EmbeddingCall, services, origin_of(request), data)


@direct_post(["/v1/rerank", "/v2/rerank", "/rerank"], RerankCall)
async def rerank(services: InjectedServices, request: TenantRequest, data: JSONBody[Json]) -> ReplyResponse:
    """Scores documents against a query, best first, as Cohere, Jina and vLLM do."""
    return await _serve(RerankCall, services, origin_of(request), data)


async def _serve(form: type[EncoderCall], services: Services, origin: Origin, body: Json) -> ReplyResponse:
    def read() -> tuple[EncoderCall, InferenceRequest]:
        return (call := form.parse(body)), call.to_request()

    call, asked = await in_thread_if_large(read)
    return call.respond(await services.inference.start(origin, asked))


SERVE_BY_PATH = {"/v1/embeddings": partial(_serve, EmbeddingCall), "/v1/rerank": partial(_serve, RerankCall)}

router = Router("/", route_handlers=[create_embeddings, rerank], tags=["Retrieval"])

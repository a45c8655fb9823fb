import os
from importlib.metadata import version

from opentelemetry import trace

_ENDPOINT_VARIABLES = ("OTEL_EXPORTER_OTLP_ENDPOINT", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT")
_EXPORT_SECONDS = 3


class Tracing:
    """Exports over OTLP and HTTP. With no endpoint, nothing is recorded or sent."""

    def __init__(self, endpoint: str | None) -> None:
        self.tracer: trace.Tracer | None = None
        self._provider = None
        if endpoint or any(map(os.environ.get, _ENDPOINT_VARIABLES)):
            # Imported here because they are slow to load.
            from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
            from opentelemetry.sdk.resources import SERVICE_NAME, Resource
            from opentelemetry.sdk.trace import TracerProvider
            from opentelemetry.sdk.trace.export import BatchSpanProcessor

            url = endpoint and endpoint.rstrip("/").removesuffix("/v1/traces") + "/v1/traces"
            resource = Resource.create({SERVICE_NAME: os.environ.get("OTEL_SERVICE_NAME", "saltgate")})
            self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
            self._provider.add_span_processor(
                BatchSpanProcessor(OTLPSpanExporter(url, timeout=_EXPORT_SECONDS))
            )
            self.tracer = self._provider.get_tracer("saltgate", version("saltgate"))

    def close(self) -> None:
        """Sends the spans that are left, and blocks until it has."""
        if self._provider:
            self._provider.shutdown()

"""OpenTelemetry traces of HTTP requests. No span contains an API key or a prompt."""

import os
from urllib.parse import quote

from starlette.types import ASGIApp, Scope

from surecall.api.middleware.access_log import PROBE_PATHS, get_request_id
from surecall.core.errors import SetupError, format_install_hint


def add_tracing(app: ASGIApp) -> ASGIApp:
    """Returns `app` unchanged unless an OTLP endpoint is set. Wrap the result in `AccessLogMiddleware`."""
    if not (os.getenv("OTEL_EXPORTER_OTLP_ENDPOINT") or os.getenv("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT")):
        return app
    try:
        from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
        from opentelemetry.instrumentation.asgi import OpenTelemetryMiddleware
        from opentelemetry.sdk.resources import Resource
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor
        from opentelemetry.trace import Span
    except ImportError:
        raise SetupError(
            f"An OTLP endpoint is set, but traces need an extra. {format_install_hint('traces')}"
        ) from None

    def annotate_span(span: Span, scope: Scope) -> None:
        path = quote(scope["path"])
        span.set_attribute("surecall.request_id", get_request_id() or "")
        # A client may put an API key in the query string.
        span.set_attributes({"http.url": path, "http.target": path, "url.query": ""})

    resource = Resource.create({"service.name": os.environ.get("OTEL_SERVICE_NAME", "surecall")})
    provider = TracerProvider(resource=resource)
    provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
    return OpenTelemetryMiddleware(
        app,
        excluded_urls=",".join(f"{path}$" for path in PROBE_PATHS),
        server_request_hook=annotate_span,
        tracer_provider=provider,
        exclude_spans=["receive", "send"],
    )

"""OpenTelemetry spans, read back through the SDK's own exporter."""

import json
import threading

import pytest
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.semconv._incubating.attributes import gen_ai_attributes

from headrace import ContextTooLong, EngineClosed
from headrace.testing import scripted_engine

CHAT = [{"role": "user", "content": "a secret"}]


class Exporter(InMemorySpanExporter):
    def export(self, spans):
        assert threading.current_thread().name != "headrace-engine", "an exporter would hold up the steps"
        return super().export(spans)


@pytest.fixture
def spans(monkeypatch):
    provider, exporter = TracerProvider(), Exporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    monkeypatch.setattr(trace, "get_tracer_provider", lambda: provider)
    return exporter.get_finished_spans


async def test_a_request_is_a_span_under_its_callers_with_the_conventions_attributes_and_no_text(spans):
    async with scripted_engine(["another secret"]) as engine:
        with trace.get_tracer("app").start_as_current_span("handler") as own:
            result = await engine.generate(CHAT, max_tokens=50, tenant="ada")
    span, _ = spans()
    assert (span.name, span.parent.span_id) == ("chat scripted", own.get_span_context().span_id)
    expected = {
        "gen_ai.operation.name": "chat", "gen_ai.request.model": "scripted", "gen_ai.request.max_tokens": 50,
        "gen_ai.usage.input_tokens": result.usage.prompt_tokens, "gen_ai.usage.output_tokens": len(result.token_ids),
        "gen_ai.response.finish_reasons": ("stop",), "headrace.queue_time": result.timings.queued,
        "headrace.tenant": "ada",
    }  # fmt: skip
    assert expected.items() <= span.attributes.items() and "secret" not in span.to_json()
    known = [value for value in vars(gen_ai_attributes).values() if isinstance(value, str)]
    assert [name for name in span.attributes if not name.startswith("headrace.") and name not in known] == []


async def test_each_request_of_a_bulk_call_has_its_span_and_its_preemptions(spans):
    async with scripted_engine(lambda request: "?" * 100, kv_cache_tokens=256) as engine:
        with trace.get_tracer("app").start_as_current_span("job"):
            await engine.generate_many(map(str, range(9)))
        *requests, job = spans()
        assert sum(each.attributes["headrace.preemptions"] for each in requests) == engine.stats().preemptions > 0
    assert [each.parent.span_id for each in requests] == 9 * [job.context.span_id]


async def test_errors_refusals_and_cancellations_end_their_spans_once(spans, caplog):
    async with scripted_engine(lambda request: "?" * 50, delay=0.02, max_context=99) as engine:
        with pytest.raises(ContextTooLong):
            await engine.generate("?" * 100)
        await (await engine.submit("a")).aclose()
        await engine.drain()
        with pytest.raises(EngineClosed):
            await engine.generate("a")
    assert [(span.attributes.get("error.type"), span.status.is_ok) for span in spans()] == [
        ("ContextTooLong", False), (None, True), ("EngineClosed", False),
    ]  # fmt: skip
    assert spans()[1].attributes["headrace.cancelled"] and "ended span" not in caplog.text


async def test_text_is_recorded_when_asked_for(spans):
    async with scripted_engine(["Yes"], trace_content=True) as engine:
        await engine.generate(CHAT)
    given, written = (json.loads(spans()[0].attributes[f"gen_ai.{side}.messages"]) for side in ("input", "output"))
    assert given == [{"role": "user", "parts": [{"type": "text", "content": "a secret"}]}]
    assert written == [{"role": "assistant", "parts": [{"type": "text", "content": "Yes"}], "finish_reason": "stop"}]

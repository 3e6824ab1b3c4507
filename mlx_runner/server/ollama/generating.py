"""/api/generate and /api/chat."""

from abc import abstractmethod
from datetime import UTC, datetime

from pydantic import TypeAdapter
from starlette.requests import Request
from starlette.responses import Response

from mlx_runner import Chunk, Model, Reply, Stream
from mlx_runner.server import logprobs
from mlx_runner.server.exchange import Exchange
from mlx_runner.server.generation import Generation, Outcome
from mlx_runner.server.ollama.bodies import ChatBody, GenerateBody, GenerationBody, Message
from mlx_runner.server.service import Service
from mlx_runner.server.wire import Failure, Json, json_response, own_field

CONVERSATION = TypeAdapter(list[Message])


async def generate(request: Request) -> Response:
    body = await GenerateBody.read(request)
    body.refuse("suffix", "template")
    if body.raw and (body.system or body.context or body.images):
        raise Failure(400, "raw leaves out the template, so it takes no system, context or images.")
    if not (body.prompt or body.images):
        return await _load_or_unload(request, body, {"response": ""})
    return Generate(request, body)


async def chat(request: Request) -> Response:
    body = await ChatBody.read(request)
    if not body.messages:
        return await _load_or_unload(
            request, body, {"message": {"role": "assistant", "content": ""}}
        )
    return Chat(request, body)


async def _load_or_unload(request: Request, body: GenerationBody, empty: Json) -> Response:
    if body.keep_alive != 0:
        return Load(request, body, empty)
    service = Service.of(request)
    service.pool.unload(await service.find(body.model))
    return json_response(_event(body, empty, done=True, done_reason="unload"))


class Load(Exchange):
    def __init__(self, request: Request, body: GenerationBody, empty: Json) -> None:
        super().__init__(request, body.model, body.keep_alive)
        self._body, self._empty = body, empty

    async def answer(self, model: Model) -> None:
        await self.reply(_event(self._body, self._empty, done=True, done_reason="load"))


class OllamaGeneration(Generation):
    def __init__(self, request: Request, body: GenerationBody) -> None:
        super().__init__(request, body.model, body.stream, body.keep_alive)
        self._body = body

    @abstractmethod
    def content(self, part: Reply) -> Json:
        """The fields that hold a reply, or a part of one."""

    def event(self, chunk: Chunk) -> Json:
        return _event(self._body, self.content(Reply(chunk.text, chunk.thinking)), done=False)

    def last_events(self, outcome: Outcome) -> list[Json]:
        events = [self.final(outcome, Reply())]
        if calls := outcome.reply.tool_calls:
            events.insert(0, _event(self._body, self.content(Reply(tool_calls=calls)), done=False))
        return events

    def whole(self, outcome: Outcome) -> Json:
        return self.final(outcome, outcome.reply)

    def final(self, outcome: Outcome, part: Reply) -> Json:
        reply, usage = outcome.reply, outcome.reply.usage
        event = _event(
            self._body,
            self.content(part),
            done=True,
            # Clients take "stop" to mean that the answer is complete.
            done_reason="stop" if reply.finish_reason in ("stop", "tool_calls") else "length",
            total_duration=_nanoseconds(outcome.total_seconds),
            load_duration=_nanoseconds(outcome.load_seconds),
            prompt_eval_count=usage.prompt_tokens,
            prompt_eval_duration=_nanoseconds(usage.prompt_seconds),
            eval_count=usage.generated_tokens,
            eval_duration=_nanoseconds(usage.decode_seconds),
        )
        if self._body.logprobs:
            event["logprobs"] = logprobs.of_answer(outcome, self._body.top_logprobs)
        return event | own_field(reply)


class Generate(OllamaGeneration):
    """Its `context` is opaque to clients. Ours spells the conversation so far, byte by byte."""

    _body: GenerateBody

    def start(self, model: Model) -> Stream:
        body, options = self._body, self._body.options_for(model)
        if body.raw:
            return model.complete(body.prompt, **options)
        try:
            turns = CONVERSATION.validate_json(bytes(body.context) or b"[]")
        except ValueError:
            raise Failure(400, "context should be one that this server has returned.") from None
        question = Message.model_construct(role="user", content=body.prompt, images=body.images)
        self._turns = [*turns, question]
        system = [{"role": "system", "content": body.system}] if body.system else []
        messages = system + [turn.for_model() for turn in self._turns]
        return model.chat(messages, think=body.thinks(model), **options)

    def content(self, part: Reply) -> Json:
        return {"response": part.text} | _unless_empty(thinking=part.thinking)

    def final(self, outcome: Outcome, part: Reply) -> Json:
        event = super().final(outcome, part)
        if not self._body.raw:
            turns = [*self._turns, Message(role="assistant", content=outcome.reply.text)]
            texts = {"__all__": {"role", "content"}}
            event["context"] = list(CONVERSATION.dump_json(turns, include=texts))
        return event


class Chat(OllamaGeneration):
    _body: ChatBody

    def start(self, model: Model) -> Stream:
        body, messages = self._body, [message.for_model() for message in self._body.messages]
        options = body.options_for(model)
        return model.chat(messages, think=body.thinks(model), tools=body.tools, **options)

    def content(self, part: Reply) -> Json:
        calls = [
            {
                "id": call.id,
                "function": {"index": n, "name": call.name, "arguments": call.arguments},
            }
            for n, call in enumerate(part.tool_calls)
        ]
        message = {"role": "assistant", "content": part.text}
        return {"message": message | _unless_empty(thinking=part.thinking, tool_calls=calls)}


def _event(body: GenerationBody, content: Json, **status: object) -> Json:
    return {"model": body.model, "created_at": datetime.now(UTC).isoformat()} | content | status


def _unless_empty(**fields: object) -> Json:
    return {name: value for name, value in fields.items() if value}


def _nanoseconds(seconds: float) -> int:
    return max(1, round(seconds * 1e9))  # Clients divide by these.

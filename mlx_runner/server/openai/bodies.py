"""What OpenAI's clients send, and what it means in our API's terms."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, AliasChoices, BeforeValidator, Field

from mlx_runner.server.bodies import Body, ModelName, Whole
from mlx_runner.server.logprobs import MOST_ALTERNATIVES
from mlx_runner.server.wire import Failure, Json

Alternatives = Annotated[Whole, Field(ge=0, le=MOST_ALTERNATIVES)]


class Text(Body):
    type: Literal["text"]
    text: str


def _inline(url: str) -> str:
    if not url.startswith("data:"):
        raise ValueError("Input should be a data: URL. This server opens no file or site")
    return url


class DataUrl(Body):
    url: Annotated[str, AfterValidator(_inline)]


class Image(Body):
    """The only form of an image that a request may have: any other would name a file or a site."""

    type: Literal["image_url"]
    image_url: DataUrl


def _as_parts(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


Parts = Annotated[list[Annotated[Text | Image, Field(discriminator="type")]], Field(fail_fast=True)]


def _no_images(images: Any) -> None:
    if images:
        raise ValueError("This is Ollama's form. Here an image is an image_url part of the content")


class Message(Body):
    role: str
    content: Annotated[Parts | None, BeforeValidator(_as_parts)] = None
    name: str | None = None
    reasoning_content: str | None = Field(
        None, validation_alias=AliasChoices("reasoning_content", "reasoning")
    )
    tool_calls: Any = None
    tool_call_id: str | None = None
    images: Annotated[None, BeforeValidator(_no_images)] = None


class NamedSchema(Body):
    content: Json = Field(alias="schema")


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: NamedSchema | None = None

    def for_model(self) -> str | Json | None:
        if self.type != "json_schema":
            return "json" if self.type == "json_object" else None
        if self.json_schema is None:
            raise Failure(400, "response_format.json_schema: Field required.")
        return self.json_schema.content


class StreamOptions(Body):
    include_usage: bool = False


class Sampling(Body):
    """The fields that have the names of our own options, which check their ranges."""

    max_tokens: Whole | None = Field(
        None, validation_alias=AliasChoices("max_completion_tokens", "max_tokens")
    )
    temperature: float | None = None
    top_p: float | None = None
    top_k: Whole | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    seed: Whole | None = None
    stop: Any = None


class GenerationBody(Sampling):
    model: ModelName = ""
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    response_format: ResponseFormat = ResponseFormat()
    n: Literal[1] = 1
    logit_bias: Any = None

    def options(self) -> Json:
        sampling = {name: getattr(self, name) for name in Sampling.model_fields}
        return sampling | {"format": self.response_format.for_model()}


class ChatBody(GenerationBody):
    messages: Annotated[list[Message], Field(min_length=1, fail_fast=True)]
    tools: Any = None
    tool_choice: Any = None
    parallel_tool_calls: bool = True
    functions: Any = None
    reasoning_effort: str | None = None
    logprobs: bool = False
    top_logprobs: Alternatives = 0


def _one_prompt(prompt: Any) -> Any:
    if isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list):
        if len(prompt) > 1:
            raise ValueError("Send each prompt as a request of its own. They run as one batch")
        prompt = prompt[0]
    if not isinstance(prompt, str | list):
        raise ValueError("Input should be a string or a list of token ids")
    return prompt


class CompletionBody(GenerationBody):
    prompt: Annotated[Any, BeforeValidator(_one_prompt)]
    logprobs: Alternatives | None = None
    best_of: Literal[1] = 1
    echo: bool = False
    suffix: str = ""

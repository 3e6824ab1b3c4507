"""From what a caller gives to the tokens that the model reads."""

import operator
from collections.abc import Iterable
from typing import Any

from mlx_runner.checkpoints.folder import Checkpoint
from mlx_runner.errors import ContextError, RequestError
from mlx_runner.images.reader import Attachment
from mlx_runner.text.calls import format_of
from mlx_runner.text.calls.history import with_calls_checked
from mlx_runner.text.calls.toolbox import Toolbox
from mlx_runner.text.formats import read_tokenizer
from mlx_runner.text.illustrator import Illustrator
from mlx_runner.text.messages import Messages, images_apart, map_text, normalise
from mlx_runner.text.prompt import Prompt
from mlx_runner.text.settings import TextSettings
from mlx_runner.text.streaming import THINK_END, THINK_START, Thinking
from mlx_runner.text.template import ChatTemplate


class Prompter:
    def __init__(self, checkpoint: Checkpoint) -> None:
        settings = TextSettings.read(checkpoint)
        self.tokenizer = read_tokenizer(checkpoint, settings)
        self.template = ChatTemplate(settings.template, settings.named)
        self.can_think = "thinking" in self.template.capabilities
        self.calls = format_of(settings.template)
        self.end_tokens = settings.end_tokens(self.tokenizer.controls)
        self.closing_tokens = self.tokenizer.encode(f"\n{THINK_END}\n\n")
        self.illustrator = Illustrator(checkpoint, self.tokenizer.controls.values())
        vision = set() if self.illustrator.why_not else {"vision"}
        self.capabilities = self.template.capabilities | vision
        self._vocab_size = checkpoint.config.size("vocab_size")

    def chat(
        self,
        messages: Messages,
        think: bool | None,
        context: int | None = None,
        toolbox: Toolbox | None = None,
    ) -> Prompt:
        prompt, images = self._rendered(messages, think, context, toolbox)
        return self.illustrator.insert(prompt, images, context) if images else prompt

    def count(self, messages: Messages, think: bool | None, toolbox: Toolbox | None) -> int:
        """The length of `chat`'s prompt, with no image decoded."""
        prompt, images = self._rendered(messages, think, None, toolbox)
        return len(prompt.tokens) + sum(image.tokens - 1 for image in images)

    def _rendered(
        self, messages: Messages, think: bool | None, context: int | None, toolbox: Toolbox | None
    ) -> tuple[Prompt, list[Attachment]]:
        if think and not self.can_think:
            raise RequestError("think is on, but this model cannot think.")
        conversation, parts = images_apart(self._with_calls(normalise(messages)))
        images = self.illustrator.measure(parts)
        if self.can_think:
            conversation = [_with_thought_apart(message) for message in conversation]
        conversation = map_text(conversation, self.tokenizer.as_text)
        variables: dict[str, Any] = {} if think is None else {"enable_thinking": think}
        if toolbox:
            variables["tools"] = [
                map_text(tool.definition, self.tokenizer.as_text) for tool in toolbox.tools.values()
            ]
        text = self.template.render(conversation, add_generation_prompt=True, **variables)
        tokens = self.checked(self.encode(text, context))

        # Qwen3.5 later rewrites the opening of its own turn, so only what precedes it is stable.
        history = self.template.render(conversation, add_generation_prompt=False, **variables)
        opening = text.removeprefix(history) if text.startswith(history) else ""
        stable = len(tokens) - max(len(self.encode(opening)), 1)
        thinking = Thinking.NEVER
        if self.can_think and text.rstrip().endswith(THINK_START):
            thinking = Thinking.OPEN
        elif self.can_think and not text.rstrip().endswith(THINK_END):
            thinking = Thinking.POSSIBLE
        return Prompt(tokens, stable, is_chat=True, thinking=thinking), images

    def raw(self, prompt: str | Iterable[int], context: int) -> Prompt:
        if isinstance(prompt, str):
            tokens, opening = self.encode(prompt, context), self.tokenizer.opening
            prompt = tokens if tokens[: len(opening)] == opening else opening + tokens
        tokens = self.checked(prompt)
        return Prompt(tokens, stable=len(tokens) - 1)

    def encode(self, text: str, context: int | None = None) -> list[int]:
        if not isinstance(text, str):
            raise RequestError(f"Expected a string, not a {type(text).__name__}.")
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise RequestError(f"The text is not valid Unicode: {error.reason}.") from None
        # Tokenizing a whole disk's worth by mistake would take minutes.
        if context and len(text) > 1_000_000:
            fewest = len(text) // self.tokenizer.longest_token
            if fewest > context:
                raise ContextError(
                    f"The prompt has {len(text)} characters, which is at least {fewest} tokens, "
                    f"but the context holds {context}."
                )
        return self.tokenizer.encode(text)

    def checked(self, ids: Iterable[int]) -> list[int]:
        try:
            if isinstance(ids, bytes | str):
                raise TypeError
            tokens = [operator.index(token) for token in ids]
        except TypeError:
            raise RequestError("Token ids should be a list of whole numbers.") from None
        for token in (min(tokens, default=0), max(tokens, default=0)):
            if not 0 <= token < self._vocab_size:
                raise RequestError(
                    f"The token id {token} is outside the vocabulary (0 to {self._vocab_size - 1})."
                )
        return tokens

    def _with_calls(self, conversation: list[dict[str, Any]]) -> list[dict[str, Any]]:
        if not any("tool_calls" in message for message in conversation):
            return conversation
        if not self.calls and "tool_calls" not in self.template.source:
            raise RequestError("messages hold tool calls, which this model's template cannot show.")
        conversation = with_calls_checked(conversation)
        return self.calls.for_template(conversation) if self.calls else conversation


def _with_thought_apart(message: dict[str, Any]) -> dict[str, Any]:
    """A template cannot find an earlier thought in the content, once its tags are plain text."""
    if not isinstance(message["content"], str):
        return message
    thought, end, answer = message["content"].partition(THINK_END)
    if message["role"] != "assistant" or not end or not thought.lstrip().startswith(THINK_START):
        return message
    thought = thought.lstrip().removeprefix(THINK_START)
    return message | {"reasoning_content": thought.strip("\n"), "content": answer.lstrip("\n")}

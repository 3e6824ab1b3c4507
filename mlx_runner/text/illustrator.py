"""Giving a prompt its images. The template marks each with one token, which becomes many."""

from collections.abc import Callable, Collection
from dataclasses import replace

from mlx_runner.checkpoints.folder import Checkpoint
from mlx_runner.errors import ContextError, LoadError, RequestError
from mlx_runner.images.fitting import advice
from mlx_runner.images.picture import Picture
from mlx_runner.images.reader import Attachment, ImageReader
from mlx_runner.text.messages import Part
from mlx_runner.text.prompt import Prompt

MOST_IMAGES = 1000  # In one conversation.


class Illustrator:
    def __init__(self, checkpoint: Checkpoint, controls: Collection[int]) -> None:
        self.why_not = ""  # Whatever is wrong with the vision's settings, text still works.
        try:
            self._reader = ImageReader(checkpoint)
            if self._reader.token not in controls:  # Then anybody could type it.
                self.why_not = "This model's image_token_id is not one of its control tokens."
        except LoadError as error:
            self.why_not = str(error)

    def measure(self, images: dict[str, Part]) -> list[Attachment]:
        if images and self.why_not:
            raise RequestError(f"Cannot read {next(iter(images))}. {self.why_not}")
        if len(images) > MOST_IMAGES:
            raise RequestError(f"There are {len(images)} images, and the limit is {MOST_IMAGES}.")
        return [self._reader.measure(part, name) for name, part in images.items()]

    def insert(self, prompt: Prompt, attachments: list[Attachment], context: int | None) -> Prompt:
        mark = self._reader.token
        if (marks := prompt.tokens.count(mark)) != len(attachments):
            raise RequestError(
                f"The model's chat template shows {marks} of the {len(attachments)} images. "
                "Put them in the user's messages."
            )
        text_tokens = len(prompt.tokens) - marks
        length = text_tokens + sum(attachment.tokens for attachment in attachments)
        if context and length >= context:
            sizes = [attachment.size for attachment in attachments]
            raise ContextError(
                f"The prompt has {length} tokens, but the context holds {context}. "
                f"{advice(self._reader.processor, sizes, text_tokens, lambda _: context)} "
                f"As it is, the prompt needs a context of at least {length + 1}."
            )

        tokens: list[int] = []
        pictures: dict[int, Picture] = {}
        for token in prompt.tokens:
            if token == mark:
                picture = pictures[len(tokens)] = self._reader.read(attachments[len(pictures)])
                tokens += [mark] * picture.tokens
            else:
                tokens.append(token)
        stable = prompt.stable + len(tokens) - len(prompt.tokens)
        return replace(prompt, tokens=tokens, stable=stable, pictures=pictures)

    def advice(self, prompt: Prompt, holds: Callable[[int], int]) -> str:
        sizes = [picture.original for picture in prompt.pictures.values()]
        return advice(self._reader.processor, sizes, len(prompt.text_tokens), holds)

"""Turn a sentence into a typed object. The answer cannot leave the schema."""

from typing import Literal

from pydantic import BaseModel, Field

import mlx_runner


class Pet(BaseModel):
    name: str = Field(max_length=20)
    species: Literal["cat", "dog", "parrot"]
    age: int = Field(ge=0, le=100)


with mlx_runner.load("smollm2:135m") as model:
    question = "Luna is a cat. She is 3 years old. Give her name, species and age as JSON."
    reply = model.chat(question, format=Pet, temperature=0).result()

print(repr(Pet.model_validate_json(reply.text)))

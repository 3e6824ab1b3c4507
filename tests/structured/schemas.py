"""Fifty schemas of the kinds that people write, each with a request that suits it."""

import datetime
import enum
import uuid
from typing import Annotated, Literal

from pydantic import BaseModel, Field


def record(**properties):
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }


def text(**keywords):
    return {"type": "string", **keywords}


def array(items, **keywords):
    return {"type": "array", "items": items, **keywords}


def integer(low, high, **keywords):
    return {"type": "integer", "minimum": low, "maximum": high, **keywords}


class Size(enum.Enum):
    SMALL = "small"
    LARGE = "large"


class Item(BaseModel):
    name: str = Field(max_length=20)
    size: Size
    price: float = Field(gt=0, le=100)


class Order(BaseModel):
    id: uuid.UUID
    day: datetime.date
    items: list[Item] = Field(min_length=1, max_length=2)
    note: str | None = None


class Circle(BaseModel):
    shape: Literal["circle"]
    radius: int


class Square(BaseModel):
    shape: Literal["square"]
    side: int


class Drawing(BaseModel):
    figure: Annotated[Circle | Square, Field(discriminator="shape")]


WORD, FLAG, NULL = text(maxLength=12), {"type": "boolean"}, {"type": "null"}
FORMATS = ("date", "time", "date-time", "duration", "email", "hostname", "ipv4", "ipv6", "uuid")

SCHEMAS = {
    **{f"a value of the kind {name}": record(value=text(format=name)) for name in FORMATS},
    "any facts about Paris": {"type": "object"},
    "anything": {},
    "a greeting": text(),
    "a long word": text(minLength=8, maxLength=14),
    "a postcode": text(pattern="^[A-Z]{2}[0-9]{1,2} [0-9][A-Z]{2}$"),
    "a colour code": record(colour=text(pattern="^#[0-9a-f]{6}$")),
    "a word with an x": text(pattern="x", maxLength=10),
    "a Greek word": text(pattern="^[α-ω]{3,8}$"),
    "a quotation": text(pattern='^"[a-z]{2,6}"\\n$'),
    "a year": integer(1900, 2100),
    "a frost in degrees": integer(-40, -1),
    "a multiple of seven": integer(10, 500, multipleOf=7),
    "a probability": record(p={"type": "number", "exclusiveMinimum": 0, "exclusiveMaximum": 1}),
    "the height of a door": record(metres={"type": "number"}),
    "whether ice is cold": FLAG,
    "nothing": NULL,
    "a mood": {"enum": ["happy", "sad", "so-so"]},
    "any one choice": {"enum": [1, "1", None, True, [1], {"a": 1.5}]},
    "a city of Asia": {"enum": ["東京", "서울", "Hà Nội", "🏯"]},
    "the version": {"const": {"version": [1, 0], "tag": 'a "b" \\ c'}},
    "a name, if any": {"type": ["string", "null"], "maxLength": 10},
    "three fruits": array(WORD, minItems=3, maxItems=3),
    "some dice throws": array(integer(1, 6), minItems=2, maxItems=8),
    "a matrix": array(array(integer(0, 9), minItems=2, maxItems=2), minItems=2, maxItems=2),
    "a name, an age and a flag": array(False, prefixItems=[WORD, integer(0, 99), FLAG], minItems=3),
    "an empty list": array({}, maxItems=0),
    "two pets": array(record(name=WORD, legs=integer(0, 8)), minItems=2, maxItems=2),
    "a person": record(name=text(), age={"type": "integer"}),
    "a book, with its year if known": record(title=text(), year=integer(0, 2030))
    | {"required": ["title"]},
    "a nested setting": record(a=record(b=record(c=record(d=FLAG)))),
    "odd keys": record(**{"a b": FLAG, 'q"': NULL, "é/~": integer(0, 1), "": FLAG}),
    "scores by name": {
        "type": "object",
        "additionalProperties": integer(0, 10),
        "maxProperties": 3,
    },
    "one switch or more": record()
    | {"patternProperties": {"^use_[a-z]{1,6}$": FLAG}, "minProperties": 1, "maxProperties": 2},
    "a number or a word": {"anyOf": [integer(0, 99), WORD]},
    "a result or an error": {
        "oneOf": [record(ok={"const": True}), record(ok={"const": False}, why=WORD)]
    },
    "a teenager's age": {"allOf": [integer(0, 19), integer(13, 99)]},
    "a line between points": record(start={"$ref": "#/$defs/point"}, end={"$ref": "#/$defs/point"})
    | {"$defs": {"point": record(x=integer(0, 9), y=integer(0, 9))}},
    "a linked list": record(value=integer(0, 9), next={"anyOf": [NULL, {"$ref": "#"}]}),
    "a tag, in an older draft": record(tag={"$ref": "#/definitions/tag"})
    | {"$schema": "http://json-schema.org/draft-07/schema#", "definitions": {"tag": WORD}},
    "an order": Order.model_json_schema(),
    "a drawing": Drawing.model_json_schema(),
}

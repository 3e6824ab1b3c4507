"""Ask several questions at once. Open streams run as one batch, with or without asyncio."""

import asyncio

import mlx_runner

COUNTRIES = ["France", "Japan", "Kenya", "Peru"]


async def ask(model: mlx_runner.Model, country: str) -> None:
    stream = model.chat(f"What is the capital of {country}?", max_tokens=24)
    print("".join([chunk.text async for chunk in stream]))


async def main() -> None:
    with mlx_runner.load("smollm2:135m") as model:
        await asyncio.gather(*(ask(model, country) for country in COUNTRIES))


asyncio.run(main())

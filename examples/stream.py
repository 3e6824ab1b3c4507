"""Print a reply as it is written, then what it cost."""

import mlx_runner

with mlx_runner.load("smollm2:135m") as model:
    stream = model.chat("Why is the sky blue?", max_tokens=80)
    for chunk in stream:
        print(chunk.text, end="", flush=True)
    reply = stream.result()

print(f"\n\n{reply.finish_reason}: {reply.usage}")

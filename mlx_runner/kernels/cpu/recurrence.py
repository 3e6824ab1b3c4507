"""The two operations of a linear-attention layer that run along time."""

from mlx_runner.kernels.cpu.compiler import HOST
from mlx_runner.kernels.cpu.functions import sigmoid, zeros
from mlx_runner.kernels.cpu.kernel import kernel
from mlx_runner.kernels.cpu.language import (
    LANES,
    Floats,
    Value,
    filled,
    integer,
    loop,
    vectors,
    where,
)

SLAB = (4 if HOST.wide_registers else 2) * LANES  # Columns of a memory that are updated together.


@kernel
def convolve(
    token: Value, window: Floats, weight: Floats, out: Floats, *, channels: int, taps: int
) -> None:
    for channel, lanes in vectors(channels):
        mixed = filled(0.0)
        for tap in range(taps):
            sample = window.load((token + tap) * channels + channel, lanes)
            mixed += sample * weight.load(tap * channels + channel, lanes)
        out.store(token * channels + channel, mixed * sigmoid(mixed), lanes)


@kernel
def delta_rule(
    head: Value,
    queries: Floats,
    keys: Floats,
    values: Floats,
    decay: Floats,
    beta: Floats,
    old_memory: Floats,
    memory: Floats,
    out: Floats,
    tokens: Value,
    *,
    heads: int,
    key_heads: int,
    key_size: int,
    value_size: int,
    decay_per_channel: bool,
) -> None:
    """Here a head's memory lies as [key, value]. Its columns are independent and fill the lanes."""
    key_head = head // (heads // key_heads)
    old_memory += head * (key_size * value_size)
    memory += head * (key_size * value_size)

    def run_slab(left: Value, width: int) -> None:
        parts = [(left + at, min(LANES, width - at)) for at in range(0, width, LANES)]
        for token in loop(tokens):
            here = token * heads + head
            key, query = (x + (token * key_heads + key_head) * key_size for x in (keys, queries))
            source = Floats(where(token > 0, Value(memory.address), Value(old_memory.address)).ir)
            recalled, output = zeros(2, len(parts))

            for row in loop(key_size):
                kept = decay[here * key_size + row if decay_per_channel else here] * key[row]
                for (column, lanes), running in zip(parts, recalled, strict=True):
                    running.value += source.load(row * value_size + column, lanes) * kept
            surprises = [
                (values.load(here * value_size + column, lanes) - running.value) * beta[here]
                for (column, lanes), running in zip(parts, recalled, strict=True)
            ]

            for row in loop(key_size):
                kept = decay[here * key_size + row if decay_per_channel else here]
                key_entry, query_entry = key[row], query[row]
                columns = zip(parts, surprises, output, strict=True)
                for (column, lanes), surprise, running in columns:
                    cell = row * value_size + column
                    updated = source.load(cell, lanes) * kept + surprise * key_entry
                    memory.store(cell, updated, lanes)
                    running.value += updated * query_entry
            for (column, lanes), running in zip(parts, output, strict=True):
                out.store(here * value_size + column, running.value, lanes)

    whole = value_size - value_size % SLAB
    for left in loop(whole, step=SLAB):
        run_slab(left, SLAB)
    if whole < value_size:
        run_slab(integer(whole), value_size - whole)

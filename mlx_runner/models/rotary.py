"""How fast each pair of a head's dimensions turns with the token's position, and with which one."""

import numpy as np
from numpy.typing import NDArray

from mlx_runner.checkpoints.config import Config
from mlx_runner.errors import LoadError


def wavelengths(config: Config, head_size: int) -> NDArray[np.float32]:
    """For each rotating pair, the number of positions in which it turns by one radian."""
    own = config.section("rope_parameters", "rope_scaling")
    rope = Config(config.settings | own.settings, config.origin)
    rotating = int(head_size * rope.number("partial_rotary_factor", 1.0))
    if own.get("rotary_dim"):
        rotating = own.size("rotary_dim")
    if not 2 <= rotating <= head_size or rotating % 2:
        raise LoadError(f"{config.origin}: cannot rotate {rotating} of {head_size} dimensions.")
    plain = rope.number("rope_theta", 10000.0) ** (np.arange(0, rotating, 2) / rotating)

    match own.get("rope_type") or own.get("type", "default"):
        case "default":
            scaled = plain
        case "linear":
            scaled = plain * rope.number("factor")
        case "llama3":
            # Pairs that turned often within the first training's context stay as they are,
            # slow ones are stretched by `factor`, and those between are blended.
            turns = rope.size("original_max_position_embeddings") / (2 * np.pi * plain)
            slow, fast = rope.number("low_freq_factor"), rope.number("high_freq_factor")
            kept = np.interp(turns, [slow, fast], [0, 1])
            scaled = plain / (kept + (1 - kept) / rope.number("factor"))
        case other:
            raise LoadError(f"{config.origin}: the rotary scaling {other!r} is not supported.")
    return np.asarray(scaled, np.float32)


# In an image, each pair follows one axis: 0 for time, 1 for the row or 2 for the column.


def axes_in_runs(config: Config, pairs: int) -> NDArray[np.int64]:
    sections = _sections(config, [16, 24, 24])
    if sum(sections) != pairs:
        raise LoadError(f"{config.origin}: mrope_section should add up to {pairs}.")
    return np.repeat(np.arange(3), sections)


def axes_in_turn(config: Config, pairs: int) -> NDArray[np.int64]:
    """Once the row or the column has had its share, time takes its turns."""
    rounds, axes = np.divmod(np.arange(pairs), 3)
    return np.where(rounds < np.array(_sections(config, [11, 11, 10]))[axes], axes, 0)


def _sections(config: Config, published: list[int]) -> list[int]:
    rope = config.section("rope_parameters", "rope_scaling")
    match rope.get("mrope_section", published):
        case [int(time), int(row), int(column)] if min(time, row, column) >= 0:
            return [time, row, column]
    raise rope.error("mrope_section", "three whole numbers")

"""How fast each pair of a head's dimensions turns with the token's position."""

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

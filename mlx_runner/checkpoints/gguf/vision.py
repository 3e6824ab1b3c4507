"""What Ollama's GGUFs say of their vision tower, as the files that they were converted from."""

from typing import Any

from mlx_runner.checkpoints.gguf.header import Header

# The name in config.json or preprocessor_config.json -> the keys under ARCHITECTURE.vision.
TOWER = {
    "depth": ["block_count"],
    "hidden_size": ["embedding_length"],
    "intermediate_size": ["intermediate_size"],
    "num_heads": ["attention.head_count"],
    "patch_size": ["patch_size"],
    "spatial_merge_size": ["spatial_merge_size"],
    "temporal_patch_size": ["temporal_patch_size"],
    "rms_norm_eps": ["attention.layer_norm_rms_epsilon"],
}
PROCESSOR = {
    "min_pixels": ["min_pixels", "shortest_edge"],
    "max_pixels": ["max_pixels", "longest_edge"],
    "image_mean": ["image_mean"],
    "image_std": ["image_std"],
}
# No key has these sizes of Qwen3.5's tower. They are the rows of a tensor.
ROWS = {
    "intermediate_size": "v.blk.0.mlp.linear_fc1.weight",
    "num_position_embeddings": "v.pos_embed.weight",
}


def vision_settings(header: Header, architecture: str) -> dict[str, Any]:
    """The values are checked where they are used, so that a flaw in them spares the text model."""
    metadata, tensors = header.metadata, header.tensors

    def gathered(names: dict[str, list[str]]) -> dict[str, Any]:
        keys = ((ours, f"{architecture}.vision.{key}") for ours in names for key in names[ours])
        return {ours: metadata[key] for ours, key in keys if key in metadata}

    if not (tower := gathered(TOWER)):
        return {}
    tower |= {ours: tensors[name].shape[0] for ours, name in ROWS.items() if name in tensors}
    return {
        "vision_config": tower,
        "image_processor": gathered(PROCESSOR),
        "image_token_id": metadata.get(f"{architecture}.image_token_id"),
    }

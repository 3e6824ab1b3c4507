"""Write what transformers makes of the images: seen.npz beside each checkpoint, and grids.json."""

import numpy as np
import torch
import transformers
from common import CHECKPOINTS, HERE, read_json, write_cases
from transformers.image_utils import load_image

VISION = HERE / "vision"
REPLY = 8
PROCESSORS = {
    "glm-ocr": transformers.Glm46VImageProcessorPil,
    "qwen-vision": transformers.Qwen2VLImageProcessorPil,
}

torch.set_num_threads(1)


def prompt(name, messages):
    """The model's inputs. The whole processor would need torchvision, for its videos."""
    path = CHECKPOINTS / name
    tokenizer = transformers.AutoTokenizer.from_pretrained(path)
    mark = read_json(path / "config.json")["image_token_id"]
    parts = [p for m in messages if isinstance(m["content"], list) for p in m["content"]]
    images = [load_image(str(VISION / "images" / p["image"])) for p in parts if "image" in p]
    inputs = {}
    if images:
        inputs |= PROCESSORS[name].from_pretrained(path)(images, return_tensors="pt")
    counts = [int(grid.prod()) // 4 for grid in inputs.get("image_grid_thw", [])]
    text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    marked = tokenizer.encode(text, add_special_tokens=False)
    ids = torch.tensor([[t for t in marked for _ in range(counts.pop(0) if t == mark else 1)]])
    return inputs | {"input_ids": ids, "mm_token_type_ids": (ids == mark).int()}


def write_seen(name):
    model, report = transformers.AutoModelForImageTextToText.from_pretrained(
        CHECKPOINTS / name, dtype=torch.float32, output_loading_info=True
    )
    assert not (report["missing_keys"] or report["mismatched_keys"]), report
    arrays = {}
    for case, messages in read_json(VISION / "chats.json").items():
        inputs = prompt(name, messages)
        found = model.generate(
            **inputs, max_new_tokens=REPLY, output_logits=True, return_dict_in_generate=True
        )
        logprobs = torch.cat(found.logits).log_softmax(-1)
        best = logprobs.topk(2).values
        print(name, case, logprobs.shape, f"wins by {(best[:, 0] - best[:, 1]).min():.3f}")
        arrays[f"{case}.prompt"] = inputs["input_ids"][0].int().numpy()
        arrays[f"{case}.logprobs"] = logprobs.numpy()
    np.savez_compressed(CHECKPOINTS / name / "seen.npz", **arrays)


def grids(name):
    """[width, height, rows, columns], around the bounds and where the rounding is a tie."""
    processor = PROCESSORS[name].from_pretrained(CHECKPOINTS / name)
    rng, side = np.random.default_rng(0), 2 * processor.patch_size
    sizes = [*np.exp(rng.uniform(0, 7.5, (150, 2))), *rng.integers(1, 70, (50, 2)) * side // 2]
    found = []
    for width, height in np.array(sizes, int).tolist():
        if max(width, height) <= 200 * min(width, height):
            blank = np.zeros((height, width, 3), np.uint8)
            seen = processor(blank, input_data_format="channels_last")
            found.append([width, height, *(seen["image_grid_thw"][0, 1:] // 2).tolist()])
    return found


if __name__ == "__main__":
    for name in PROCESSORS:
        write_seen(name)
    write_cases(VISION / "grids.json", {name: grids(name) for name in PROCESSORS})

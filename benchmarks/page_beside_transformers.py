"""From an image file to the first token: GLM-OCR's full size on `cpu`, beside transformers.

python benchmarks/page_beside_transformers.py /path/to/environment/bin/python

That environment needs torch, transformers and Pillow. Both sides read the same random bfloat16
weights and compute in float32, so their log-probabilities are compared too.
"""

import argparse
import json
import logging
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

TINY = Path(__file__).parents[1] / "tests" / "reference" / "checkpoints" / "glm-ocr"
FOLDER = Path(tempfile.gettempdir()) / "mlx-runner-benchmarks" / "glm-ocr-random"
MAXRSS_UNIT = 1 if sys.platform == "darwin" else 1024
TEXT = {
    "vocab_size": 59_392,
    "hidden_size": 1536,
    "intermediate_size": 4608,
    "num_hidden_layers": 16,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 131_072,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [16, 24, 24]},
}
TOWER = {
    "depth": 24,
    "hidden_size": 1024,
    "intermediate_size": 4096,
    "num_heads": 16,
    "out_hidden_size": 1536,
}
PIXELS = {"shortest_edge": 12_544, "longest_edge": 9_633_792}


def question(image: Path) -> list[dict]:
    parts = [{"type": "image", "image": str(image)}, {"type": "text", "text": "Text Recognition:"}]
    return [{"role": "user", "content": parts}]


def write_model(_: Path) -> dict:
    """The tests' tokenizer and template, with the published sizes."""
    import torch
    import transformers

    ignored = shutil.ignore_patterns("model*", "*.npz")
    shutil.copytree(TINY, FOLDER, ignore=ignored, dirs_exist_ok=True)
    processor = json.loads((TINY / "preprocessor_config.json").read_text())
    (FOLDER / "preprocessor_config.json").write_text(json.dumps(processor | {"size": PIXELS}))
    config = json.loads((TINY / "config.json").read_text())
    config["text_config"] |= TEXT
    config["vision_config"] |= TOWER
    torch.manual_seed(0)
    model = transformers.GlmOcrForConditionalGeneration(transformers.GlmOcrConfig(**config))
    model.bfloat16().save_pretrained(FOLDER)
    return {}


def run_transformers(page: Path) -> dict:
    import torch
    import transformers

    transformers.logging.disable_progress_bar()
    model = transformers.AutoModelForImageTextToText.from_pretrained(FOLDER, dtype=torch.float32)
    processor = transformers.Glm46VImageProcessorPil.from_pretrained(FOLDER)
    tokenizer = transformers.AutoTokenizer.from_pretrained(FOLDER)

    @torch.inference_mode()
    def first_token(image: Path) -> tuple[int, list[float]]:
        inputs = processor(Image.open(image), return_tensors="pt")
        text = tokenizer.apply_chat_template(
            question(image), add_generation_prompt=True, tokenize=False
        )
        text = text.replace("<|image|>", "<|image|>" * (len(inputs["pixel_values"]) // 4))
        ids = torch.tensor([tokenizer.encode(text, add_special_tokens=False)])
        kinds = (ids == model.config.image_token_id).int()
        logits = model(ids, mm_token_type_ids=kinds, logits_to_keep=1, **inputs).logits
        return ids.numel(), logits[0, -1].log_softmax(-1).tolist()

    first_token(page.with_name("small.png"))
    started = time.monotonic()
    tokens, logprobs = first_token(page)
    seconds, peak = time.monotonic() - started, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return {"seconds": seconds, "peak": peak, "tokens": tokens, "logprobs": logprobs}


def run_ours(page: Path) -> dict:
    import mlx_runner

    heard, listener, log = [], logging.Handler(), logging.getLogger("mlx_runner")
    listener.emit = lambda record: heard.append(time.monotonic())
    with mlx_runner.load(FOLDER, device="cpu") as model:
        model.chat(question(page.with_name("small.png")), max_tokens=1).result()
        log.setLevel(logging.DEBUG)
        log.addHandler(listener)
        started = time.monotonic()
        reply = model.chat(question(page), max_tokens=1, logprobs=TEXT["vocab_size"]).result()
        seconds = time.monotonic() - started
    whose = resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN
    return {
        "seconds": seconds,
        "peak": sum(resource.getrusage(who).ru_maxrss for who in whose),
        "tokens": reply.usage.prompt_tokens,
        "logprobs": [value for _, value in sorted(reply.logprobs[0].items())],
        "silence": max(later - earlier for earlier, later in pairwise([started, *heard])),
        "incidents": len(reply.incidents),
    }


JOBS = {job.__name__: job for job in (write_model, run_transformers, run_ours)}


def draw_page(path: Path, width: int, height: int) -> Path:
    page = Image.new("RGB", (width, height), "white")
    lines = (f"Line {n} of a page that is only here to be timed." for n in range(height // 30))
    ImageDraw.Draw(page).text((40, 40), "\n".join(lines), "black", font_size=24)
    page.save(path)
    return path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python", help="the interpreter that has transformers")
    parser.add_argument("--size", type=int, nargs=2, default=(1000, 1400), metavar="PIXELS")
    arguments = parser.parse_args()
    FOLDER.mkdir(parents=True, exist_ok=True)
    draw_page(FOLDER / "small.png", 224, 224)  # It warms both up, and loads our tower.
    page = draw_page(FOLDER / "page.png", *arguments.size)

    def result(python: str, job: str) -> dict:
        return json.loads(subprocess.check_output([python, __file__, job, page]))

    if not (FOLDER / "model.safetensors").exists():
        result(arguments.python, "write_model")
    ours, theirs = result(sys.executable, "run_ours"), result(arguments.python, "run_transformers")
    for name, found in {"mlx-runner": ours, "transformers": theirs}.items():
        peak = found["peak"] * MAXRSS_UNIT / 1e9
        print(f"{name}: {found['tokens']} tokens in {found['seconds']:.1f} s, peak {peak:.2f} GB")
    weights = (FOLDER / "model.safetensors").stat().st_size / 1e9
    difference = np.abs(np.subtract(ours["logprobs"], theirs["logprobs"])).max()
    print(f"weights {weights:.2f} GB; log-probabilities differ by at most {difference:.1e}")
    print(f"longest silence {ours['silence']:.1f} s; {ours['incidents']} incidents")


if __name__ == "__main__":
    if len(sys.argv) == 3 and sys.argv[1] in JOBS:
        print(json.dumps(JOBS[sys.argv[1]](Path(sys.argv[2]))))
    else:
        main()

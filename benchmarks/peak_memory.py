"""Peak resident memory of the caller and its worker together, beyond the weights.

python benchmarks/peak_memory.py smollm2:360m --prompt-tokens 1000
python benchmarks/peak_memory.py qwen3.5-2b-random
"""

import argparse
import subprocess
import sys

from sizes import source_of

from mlx_runner.checkpoints.folder import weight_files
from mlx_runner.checkpoints.locate import locate

CALLER = """
import resource, sys
import mlx_runner

with mlx_runner.load(sys.argv[1], device="cpu") as model:
    if length := int(sys.argv[2]):
        prompt = model.tokenize(", ".join(map(str, range(length))))[:length]
        model.complete(prompt, max_tokens=32).result()
    else:
        messages = []
        for question in ("Hello!", "Why is the sky blue?", "Thank you."):
            messages.append({"role": "user", "content": question})
            reply = model.chat(messages, max_tokens=24, think=False).result()
            messages.append({"role": "assistant", "content": reply.text})
whose = resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN
print(model.context, *(resource.getrusage(who).ru_maxrss for who in whose))
"""
MAXRSS_UNIT = 1 if sys.platform == "darwin" else 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--prompt-tokens", default="0", help="by default, a chat of three turns")
    arguments = parser.parse_args()
    folder = locate(source_of(arguments.model)).path
    command = [sys.executable, "-c", CALLER, folder, arguments.prompt_tokens]
    context, *peaks = map(int, subprocess.check_output(command).split())
    caller, worker = (peak * MAXRSS_UNIT / 1e6 for peak in peaks)
    weights = sum(path.stat().st_size for path in weight_files(folder)) / 1e6
    print(f"{arguments.model}, context {context}: caller {caller:.0f} MB, worker {worker:.0f} MB")
    print(f"the weights ({weights:.0f} MB) plus {caller + worker - weights:.0f} MB")


if __name__ == "__main__":
    main()

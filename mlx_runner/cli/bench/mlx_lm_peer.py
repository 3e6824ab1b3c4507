"""mlx-lm as a side. It runs in a process of its own, in whichever Python has it."""

import importlib.util
import json
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from mlx_runner.checkpoints.folder import Checkpoint
from mlx_runner.checkpoints.gguf import GgufCheckpoint
from mlx_runner.cli.bench.child import Child, Unmeasurable
from mlx_runner.cli.bench.prompts import QUESTION
from mlx_runner.cli.bench.sides import Command, Timing

BANNER = b"==========\n"  # Its command prints this before the reply.

# For each line of input it reads the prompt's file, and answers with the fields of a `Timing`.
PROGRAM = """
import json, pathlib, sys, time

answers, sys.stdout = sys.stdout, sys.stderr
folder, device, prompt_file = sys.argv[1:]
import mlx.core as mx

mx.set_default_device(getattr(mx, device))
import mlx_lm

model, tokenizer = mlx_lm.load(folder)
print(mlx_lm.__version__, file=answers, flush=True)
for line in sys.stdin:
    prompt = tokenizer.encode(pathlib.Path(prompt_file).read_text("utf-8"))
    times = []
    for step in mlx_lm.stream_generate(model, tokenizer, prompt, max_tokens=int(line)):
        times.append(time.perf_counter())
    mx.synchronize()  # It runs a step ahead, which must not spill into the other side's turn.
    # Prefill is by its own clock, which leaves out the setting up of a request.
    timing = len(prompt), len(prompt) / step.prompt_tps, len(times), times[-1] - times[0]
    print(json.dumps(timing), file=answers, flush=True)
"""


class MlxLm:
    def __init__(self, program: Child, prompt_file: Path) -> None:
        self._program, self._prompt_file = program, prompt_file
        self.name = f"mlx-lm {program.read_line()}"

    def time(self, prompt: str, max_tokens: int) -> Timing:
        self._prompt_file.write_text(prompt, "utf-8")
        self._program.write_line(str(max_tokens))
        try:
            return Timing(*json.loads(self._program.read_line()))
        except (ValueError, TypeError) as error:
            raise Unmeasurable(f"mlx-lm's answer could not be read: {error}.") from None


@contextmanager
def start_mlx_lm(checkpoint: Checkpoint, on_gpu: bool) -> Iterator[MlxLm]:
    python = python_for(checkpoint)
    with tempfile.TemporaryDirectory() as scratch:
        prompt_file = Path(scratch, "prompt.txt")
        arguments = str(checkpoint.path), "gpu" if on_gpu else "cpu", str(prompt_file)
        with Child("mlx-lm", [python, "-c", PROGRAM, *arguments]) as program:
            yield MlxLm(program, prompt_file)


def generate_command(checkpoint: Checkpoint, on_gpu: bool) -> Command:
    python = python_for(checkpoint)
    if sys.platform == "darwin" and not on_gpu:
        raise Unmeasurable("Its command always takes the GPU.")
    flags = "--model", str(checkpoint.path), "--prompt", QUESTION
    return Command("mlx-lm", [python, "-m", "mlx_lm", "generate", *flags], BANNER)


def python_for(checkpoint: Checkpoint) -> str:
    python = find_python()
    if isinstance(checkpoint, GgufCheckpoint):
        raise Unmeasurable("It does not read GGUF files.")
    return python


def find_python() -> str:
    """The one behind its commands, wherever pipx, uv or Homebrew has put them, or else this one."""
    if found := shutil.which("mlx_lm.generate"):
        script = Path(found).resolve()
        opening = script.read_bytes().partition(b"\n")[0].decode(errors="replace")
        named = Path(opening.removeprefix("#!").partition(" -")[0].strip())
        # Where that path is long or has spaces, the script opens with /bin/sh.
        return str(named if named.name.startswith("python") else script.with_name("python"))
    if importlib.util.find_spec("mlx_lm"):
        return sys.executable
    raise Unmeasurable("There is no mlx_lm.generate on the PATH.")

"""`python -m mlx_runner` is the `mlx-runner` command."""

from mlx_runner.cli import main

if __name__ == "__main__":
    main(prog_name="mlx-runner")

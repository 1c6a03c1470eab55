"""Run the stage that the first argument names."""

import sys

from embedding_repair.core.utils.memory import enable_huge_pages
from stages.support import warm

# These need no torch, so they do not wait for a warm process to start.
LIGHT = ("prepare", "ensemble", "report")


def run(name: str, *arguments: str) -> None:
    from importlib import import_module

    from embedding_repair.core.utils.program import run_as_program
    from stages.support.params_guard import guard_params

    with run_as_program(), guard_params(name) as config:
        import_module(f"stages.{name}").main(config, *arguments)


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit("Name a stage, as in `python -m stages detect`.")
    enable_huge_pages()
    warm.hand_over(is_heavy=sys.argv[1] not in LIGHT)
    run(*sys.argv[1:])

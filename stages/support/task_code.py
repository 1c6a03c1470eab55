"""Digesting the code of the tasks in use, so that an edit to another task reruns no stage."""

import inspect
from pathlib import Path
from types import ModuleType

from embedding_repair import tasks
from embedding_repair.core.task.base import Task
from embedding_repair.core.utils.files import digest_files


def digest_task_code(*used_tasks: Task) -> str:
    """Cover the tasks' modules, and the modules of `tasks` that they import."""
    modules: set[ModuleType] = set()
    pending: list[object] = [type(task) for task in used_tasks]
    while pending:
        module = inspect.getmodule(pending.pop())
        if module and module.__name__.startswith(f"{tasks.__name__}.") and module not in modules:
            modules.add(module)
            pending += vars(module).values()
    # An imported constant does not name its module.
    shared_files = Path(inspect.getfile(tasks)).with_name("common").glob("*.py")
    return digest_files(sorted({*shared_files, *map(Path, map(inspect.getfile, modules))}))

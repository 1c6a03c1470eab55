"""Where an experiment and its files wait until a tracker has taken them."""

import shutil
from collections.abc import Mapping
from pathlib import Path

from embedding_repair.core.utils.files import write_atomically, write_json
from embedding_repair.core.utils.log import logger
from stages.tracking.experiment import Experiment
from stages.tracking.tracker import RECORD_NAME, Tracker, read_record


class Outbox:
    def __init__(self, directory: Path) -> None:
        self.directory = directory

    def waiting(self) -> list[Path]:
        """Oldest first. A hidden folder is one that was being written or removed."""
        entries = filter(Path.is_dir, self.directory.glob("[!.]*"))
        return sorted(entries, key=lambda entry: entry.stat().st_mtime_ns)

    def post(self, key: str, experiment: Experiment, files: Mapping[str, Path]) -> None:
        earlier = read_record(self.directory / key / RECORD_NAME)
        # As in the tracker, the first name that a user gave stays.
        record = earlier if earlier and earlier.named else experiment
        with write_atomically(self.directory / key) as temporary_path:
            write_json(temporary_path / RECORD_NAME, vars(record))
            for name, source in files.items():
                (shutil.copytree if source.is_dir() else shutil.copyfile)(
                    source, temporary_path / name
                )

    def deliver(self, tracker: Tracker) -> None:
        for leftover in filter(Path.is_dir, self.directory.glob(".*")):
            shutil.rmtree(leftover)
        for entry in self.waiting():
            if experiment := read_record(entry / RECORD_NAME):
                tracker.log(entry.name, experiment, entry)
                # Hidden first, so that a kill cannot leave half an entry waiting.
                shutil.rmtree(entry.rename(self.directory / ".sent"))
            else:
                logger.info(
                    f"Passed over {entry}: its {RECORD_NAME} is missing or damaged. Delete it."
                )

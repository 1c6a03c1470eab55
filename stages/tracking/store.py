"""The folder that keeps what has been logged, and the choice of tracker."""

import re
import sqlite3
from contextlib import closing
from dataclasses import dataclass
from os.path import normpath
from pathlib import Path

from filelock import BaseFileLock, FileLock

from stages.tracking.tracker import EXPERIMENT_NAME, Tracker, load_mlflow

SQLITE = "sqlite:///"
# A database file, or a folder with or without `file:`. MLflow reserves the word databricks.
LOCAL_URI = r"(?:(?P<scheme>sqlite[+\w]*:///|file:(?!/))|(?!databricks|.*:))(?P<path>.+)"
# MLflow fills these while it builds a database. A row in any other table is somebody's work.
SETUP_TABLES = ("alembic_version", "workspaces")


@dataclass(frozen=True)
class Store:
    """`folder` is absolute. `chosen_uri` names another tracker, whose path may start beside it."""

    directory: Path
    chosen_uri: str | None = None

    @property
    def files(self) -> Path:
        return self.directory / "files"

    @property
    def uri(self) -> str:
        given = self.chosen_uri or f"{SQLITE}{self.directory.name}/mlflow.db"
        if not (local := re.fullmatch(LOCAL_URI, given)):
            return given
        return (local["scheme"] or "") + (self.directory.parent / local["path"]).as_posix()

    @property
    def database(self) -> Path | None:
        """The tracker's file, if it has one here."""
        is_local = self.uri.startswith(SQLITE)
        return Path(self.uri.removeprefix(SQLITE).split("?")[0]) if is_local else None

    def lock(self) -> BaseFileLock:
        """Whoever opens or changes the store holds this."""
        return FileLock(self.directory / "lock")

    def open(self) -> Tracker:
        if self.database and self.is_blank():
            _build(self.database)
        else:
            self.update_artifact_paths()
        is_server = not self.uri.startswith("sqlite")
        return Tracker(self.uri, self.directory / "records", None if is_server else self.files)

    def is_blank(self) -> bool:
        """The database is absent, or a kill left it half built, with nothing in it to lose."""
        if not (self.database and self.database.exists()):
            return True
        with closing(sqlite3.connect(self.database)) as connection:
            tables = connection.execute("SELECT name FROM sqlite_master WHERE type = 'table'")
            return not any(
                connection.execute(f'SELECT 1 FROM "{name}" LIMIT 1').fetchone()
                for (name,) in tables.fetchall()
                if name.removeprefix("_alembic_tmp_") not in SETUP_TABLES
            )

    def update_artifact_paths(self) -> None:
        """MLflow records the absolute paths of files, and has no call to change them."""
        # A database outside the project did not move with it, and may serve other copies too.
        if not (
            self.database and Path(normpath(self.database)).is_relative_to(self.directory.parent)
        ):
            return
        with closing(sqlite3.connect(self.database)) as connection, connection:
            query = "SELECT artifact_location FROM experiments WHERE name = ?"
            for (recorded,) in connection.execute(query, (EXPERIMENT_NAME,)).fetchall():
                if recorded == self.files.as_uri() or not re.fullmatch("file:.*/files", recorded):
                    continue
                for table, column in ("experiments", "artifact_location"), ("runs", "artifact_uri"):
                    update = f"UPDATE {table} SET {column} = replace({column}, ?, ?)"
                    connection.execute(update, (recorded, self.files.as_uri()))


def _build(database: Path) -> None:
    """On disk, MLflow's migrations are slow and a kill splits them. A copy is one transaction."""
    load_mlflow()
    from mlflow.store.db.utils import _initialize_tables
    from sqlalchemy import create_engine

    database.parent.mkdir(parents=True, exist_ok=True)
    with (
        closing(sqlite3.connect(":memory:")) as temporary_path,
        closing(sqlite3.connect(database)) as real,
    ):
        _initialize_tables(create_engine("sqlite://", creator=lambda: temporary_path))
        temporary_path.backup(real)

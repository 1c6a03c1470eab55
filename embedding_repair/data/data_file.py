"""A data file's bytes and lines, whether it is uncompressed, gzipped or zipped."""

import gzip
import io
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path, PurePath
from typing import Any
from zipfile import ZipFile

from embedding_repair.core.config import DataConfig
from embedding_repair.core.utils.errors import RepairError, get_first_line
from embedding_repair.core.utils.log import logger
from embedding_repair.core.utils.memory import get_available_gibibytes

MAX_CHARACTERS = 1_000_000
# Per GiB of memory. Tokenized texts take about 40 times their size, and there may be two files.
MEGABYTES_PER_GIBIBYTE, ROWS_PER_GIBIBYTE = 8, 62_500


def is_unicode(text: str) -> bool:
    return text.encode(errors="replace").decode() == text


def get_max_megabytes(config: DataConfig) -> float:
    return config.max_megabytes or round(MEGABYTES_PER_GIBIBYTE * get_available_gibibytes())


def check_size(name: object, config: DataConfig, byte_count: int, row_count: int = 0) -> None:
    max_rows = config.max_rows or int(ROWS_PER_GIBIBYTE * get_available_gibibytes())
    if byte_count > get_max_megabytes(config) * 1e6 or row_count > max_rows:
        raise RepairError(
            f"{name} is over the limit of {max_rows:,} rows or {get_max_megabytes(config):g} MB "
            "uncompressed. Use a sample, or raise data.max_rows or data.max_megabytes."
        )


class DataFile:
    """`suffix` is that of the data inside any compression, and one of `suffixes`."""

    def __init__(self, path: Path, suffixes: Collection[str], encoding: str) -> None:
        if not path.is_file():
            raise RepairError(f"{path} {'is not a file' if path.exists() else 'does not exist'}.")
        self.path, self._encoding, self._member = path, encoding, ""
        self.warn_once = cache(logger.warning)  # A file is read several times.
        names = [path.name.lower().removesuffix(".gz")]
        if path.suffix.lower() == ".zip":
            with self.open_binary() as file:
                # macOS adds a hidden companion of each file.
                names = [
                    name for name in ZipFile(file).namelist() if PurePath(name).name[:1] != "."
                ]
        if (
            len(matches := [name for name in names if PurePath(name).suffix.lower() in suffixes])
            != 1
        ):
            raise RepairError(
                f"{path}: expected one data file, got {len(matches)} among {names[:12]}. It ends "
                f"in one of {' '.join(suffixes)}, also if gzipped, as in texts.csv.gz."
            )
        self._member = matches[0] if path.suffix.lower() == ".zip" else ""
        self.suffix = PurePath(matches[0]).suffix.lower()

    @contextmanager
    def open_binary(self) -> Iterator[Any]:
        open_file = gzip.open if self.path.suffix.lower() == ".gz" else open
        try:
            with (
                open_file(self.path, "rb") as file,
                ZipFile(file).open(self._member) if self._member else file as data,
            ):
                yield data
        except RepairError:
            raise
        except Exception as error:  # Decompressors and openpyxl share no exception class.
            raise RepairError(f"{self.path} is unreadable: {get_first_line(error)}") from error

    def read_lines(self, limit: int = MAX_CHARACTERS) -> Iterator[str]:
        """Yield lines with their endings. CR ends a line only in a file without LF endings."""
        with self.open_binary() as file:
            unquoted = re.sub(rb'"[^"]*"?', b"", file.read(limit)).removesuffix(b"\n")
            newline = None if b"\r" in unquoted and b"\n" not in unquoted else "\n"
            file.seek(0)
            # Invalid bytes pass the decoder, so that the error can name their line.
            text = io.TextIOWrapper(file, self._encoding, "surrogateescape", newline)
            for number, line in enumerate(iter(partial(text.readline, limit + 1), ""), 1):
                if len(line) > limit:
                    raise self.build_error(number, f"over the limit of {limit:,} characters.")
                if not (line.isascii() or is_unicode(line)) or (number == 1 and "\0" in line):
                    advice = "Save it as UTF-8, or set data.encoding, as to cp1252 or utf-16."
                    raise self.build_error(number, f"the file is not {self._encoding}. {advice}")
                yield line.removeprefix("\ufeff")

    def build_error(self, line_number: int, cause: str) -> RepairError:
        return RepairError(f"{self.path}, line {line_number}: {cause}")

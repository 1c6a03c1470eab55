"""The local paths of the prepared models. DVC knows them by their content alone."""

import hashlib
import json
from dataclasses import replace
from pathlib import Path

from embedding_repair.core.checkpoint.directory import DirectorySource
from embedding_repair.core.utils.errors import RepairError
from embedding_repair.core.utils.files import read_json, write_json
from stages.support import workspace as ws

Identity = dict[str, str]


def register_source(source: DirectorySource) -> Identity:
    """Record its location for the later stages, which then ask neither the settings nor the Hub."""
    identity = _get_identity(cache_fingerprint(source))
    location = [source.name, str(source.directory), list(source.hub_files)]
    write_json(_get_record_path("models", identity), location)
    return identity


def open_registered_source(identity: Identity) -> DirectorySource:
    if (record_path := _get_record_path("models", identity)).is_file():
        name, directory, hub_files = read_json(record_path)
        if Path(directory).is_dir():
            source = cache_fingerprint(DirectorySource(name, Path(directory), hub_files))
            if _get_identity(source) == identity:
                return source
    raise RepairError("The model is not the one that was last prepared here. Run `dvc repro`.")


def cache_fingerprint(source: DirectorySource) -> DirectorySource:
    """Weights are hashed again only after their files have been touched."""
    states = [(str(file), file.stat()) for file in source.weight_files]
    key = [(name, it.st_ino, it.st_size, it.st_mtime_ns, it.st_ctime_ns) for name, it in states]
    if not (record_path := _get_record_path("fingerprints", key)).is_file():
        write_json(record_path, source.fingerprint)
    return replace(source, cached_fingerprint=read_json(record_path))


def _get_identity(source: DirectorySource) -> Identity:
    return {"weights": source.fingerprint, "config_and_tokenizer": source.setup_fingerprint}


def _get_record_path(kind: str, key: object) -> Path:
    return ws.LOCAL / kind / hashlib.sha256(json.dumps(key).encode()).hexdigest()

"""A finished repair on disk: the model, its row patch and a manifest of what changed."""

from pathlib import Path

from embedding_repair.core.checkpoint.directory import DirectorySource
from embedding_repair.core.state import RepairState
from embedding_repair.core.utils.files import join_digests, write_json
from embedding_repair.export.destination import digest_directory
from embedding_repair.export.model import export_model
from embedding_repair.pipeline.inputs import RepairInputs
from embedding_repair.steps import MODEL_SECTIONS, STEPS

MODEL, PATCH, MANIFEST = "model", "patch.safetensors", "manifest.json"
REPORT, SUBMISSION = "report.html", "submission.csv"
MANIFEST_VERSION = 1


def write_bundle(
    inputs: RepairInputs, state: RepairState, directory: Path, verdict: object = None
) -> None:
    """Call it last, since the manifest records every file that is in `directory`."""
    source, patch = inputs.model.source, state.patch
    changed_tensors, omitted_files = export_model(source, patch, directory / MODEL)
    patch.save(directory / PATCH, source)
    files, exported = digest_directory(directory), DirectorySource(MODEL, directory / MODEL)
    rows = {name: rows.ids.tolist() for name, rows in patch.tables.items()}
    manifest = {
        "format_version": MANIFEST_VERSION,
        "source_fingerprint": source.fingerprint,
        "repaired_fingerprint": join_digests(
            files[f"{MODEL}/{file.name}"] for file in exported.weight_files
        ),
        "changed_tensors": changed_tensors,
        "files_left_out": omitted_files,
        "steps": {
            step: {"rows": len(result.patch), "precision": result.precision, "note": result.note}
            for step, result in state.results.items()
            if step in STEPS
        },
        "verdict": verdict,
        "settings": {name: getattr(inputs.config, name).model_dump() for name in MODEL_SECTIONS},
        "files": files,
        "changed_rows": sorted(set().union(*rows.values())),
        "changed_rows_by_table": rows,
    }
    write_json(directory / MANIFEST, manifest)

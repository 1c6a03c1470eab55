"""Write the repaired model as a folder that plain transformers loads, and draw the report."""

from dataclasses import asdict

from embedding_repair.config import RepairConfig
from embedding_repair.core.utils.files import read_json, write_atomically
from embedding_repair.core.utils.log import logger
from embedding_repair.export.bundle import MODEL, write_bundle
from embedding_repair.report.data import ReportData
from embedding_repair.report.page import write_report
from stages.support import workspace as ws
from stages.support.state import add_labels, load_inputs
from stages.support.validation import load_validated_state


def main(config: RepairConfig) -> None:
    inputs = add_labels(load_inputs(config))
    state, verdict = load_validated_state(inputs)
    logger.info(verdict.summary)
    with write_atomically(ws.EXPORT) as temporary_path:
        write_bundle(inputs, state, temporary_path, asdict(verdict))
    logger.info(f"Wrote the repaired model to {ws.EXPORT / MODEL}")

    texts, predictions = read_json(ws.TRAIN_TEXTS), read_json(ws.PREDICTIONS)
    report_data = ReportData(texts, ws.read_scorer(), predictions, state, verdict)
    ws.FIGURES.mkdir(exist_ok=True)
    for name, image in write_report(inputs, report_data, ws.REPORT).items():
        (ws.FIGURES / f"{name}.png").write_bytes(image)

"""Damage a healthy classifier, repair it, and score the repair on texts that it never saw.

Each CASE is a quoted list of key=value words: any setting of params.yaml, or
  recipe=NAME  seed=N (for training)  damage_seed=N  share=X  special=false
  labelled=N (the other training texts lose their labels)  show=[unrepaired,label_free,final]
"""

import argparse
import tempfile
from dataclasses import dataclass, replace
from operator import eq
from pathlib import Path
from statistics import fmean

from embedding_repair import pipeline
from embedding_repair.config import RepairConfig, parse_overrides
from embedding_repair.core.checkpoint.directory import DirectorySource, open_source
from embedding_repair.core.checkpoint.patch import Patch
from embedding_repair.core.config import ConfigSection, FinetuneConfig
from embedding_repair.core.examples import Array
from embedding_repair.core.metrics import Scorer
from embedding_repair.core.runtime.inference import predict_low_precision
from embedding_repair.core.state import RepairState
from embedding_repair.core.step import UNREPAIRED
from embedding_repair.core.types import TextSplits
from embedding_repair.core.utils.program import run_as_program
from embedding_repair.data.dataset import Dataset, load_dataset
from embedding_repair.evaluation.folds import assign_folds
from embedding_repair.evaluation.probe import predict_test_outputs
from embedding_repair.export.simulate import write_damaged_model
from embedding_repair.pipeline.inputs import RepairInputs
from embedding_repair.recipes import get_recipe_settings
from embedding_repair.steps import POLISH, PRIORS, STEPS
from embedding_repair.steps.polish.shared import train_snapshots


class Case(ConfigSection):
    recipe: str = "default"
    seed: int = 0
    damage_seed: int = 23
    share: float = 0.4
    special: bool = True
    labelled: int | None = None
    show: list[str] = ["final"]  # noqa: RUF012


@dataclass
class Bench:
    intact: DirectorySource
    train: str
    test: str
    scored: Dataset
    config: RepairConfig

    def __post_init__(self) -> None:
        self.priors: dict[str, RepairState] = {}
        texts = TextSplits(test=self.scored.train_texts)
        inputs = RepairInputs.from_texts(self.intact, texts, self.config)
        self.scored_examples = inputs.data.unlabeled
        self.intact_outputs = self.predict_outputs(inputs, Patch())

    def predict_outputs(self, inputs: RepairInputs, patch: Patch) -> Array:
        with inputs.model.load_frozen_model().patched(patch, self.scored_examples) as frozen:
            return predict_low_precision(frozen, self.scored_examples, "Scoring")

    def print_row(self, name: str, state: str, outputs: Array) -> None:
        task = self.scored.task
        predictions, intact = map(task.decoder.decode_predictions, (outputs, self.intact_outputs))
        score = Scorer(task, self.scored.targets).score(predictions)
        print(
            f"| {name} | {state} | {score:.4f} | {fmean(map(eq, predictions, intact)):.3f} |",
            flush=True,
        )

    def run(self, case_text: str, temporary_directory: Path) -> None:
        overrides = parse_overrides(case_text.split())
        case = Case.model_validate(
            {key: value for key, value in overrides.items() if "." not in key}
        )
        seeds = {
            key: case.seed for step in STEPS if (key := f"{step}.seed") in self.config.flatten()
        }
        settings = {key: value for key, value in overrides.items() if "." in key}
        config = self.config.with_settings(get_recipe_settings(case.recipe) | seeds | settings)
        write_damaged_model(
            self.intact,
            temporary_directory,
            fraction=case.share,
            seed=case.damage_seed,
            break_special=case.special,
        )
        damaged = DirectorySource(self.intact.name, temporary_directory)
        data = load_dataset(damaged, self.train, self.test, config)
        count = case.labelled or len(data.targets)
        texts = TextSplits(data.train_texts[:count], data.train_texts[count:] + data.test_texts)
        inputs = RepairInputs.from_texts(damaged, texts, config)

        sections = {"runtime", "detect", *PRIORS}
        key = f"{damaged.fingerprint} {count} {config.model_dump_json(include=sections)}"
        if key not in self.priors:
            with_old_head = config.model_copy(update={"finetune": FinetuneConfig()})
            start = pipeline.create_initial_state(replace(inputs, config=with_old_head))
            self.priors[key] = pipeline.run_steps(inputs, start, PRIORS)
        for state in case.show:
            if state == "final":
                outputs = self.predict_final_outputs(inputs, data, self.priors[key])
            else:
                patch = Patch() if state == UNREPAIRED else self.priors[key].patch
                outputs = self.predict_outputs(inputs, patch)
            self.print_row(case_text, state, outputs)

    def predict_final_outputs(
        self, inputs: RepairInputs, data: Dataset, priors: RepairState
    ) -> Array:
        count, fitted = len(inputs.data.labeled), []
        held_out: list[list[int]] = [[]]
        if inputs.config.submit.source == "folds":
            folds = assign_folds(data.groups[:count], data.strata[:count], inputs.config.cv)
            held_out = [[i for i in range(count) if folds[i] == fold] for fold in set(folds)]
            whole = inputs.with_labels(data.task, data.targets, data.groups)
            sections = inputs.config.get_step_config(POLISH)
            snapshots = train_snapshots(whole.model, whole.data, priors, folds, sections)
            inputs = replace(inputs, data=replace(inputs.data, snapshots=snapshots))
        for rows in held_out:
            part = inputs.with_labels(data.task, data.targets, data.groups, rows)
            patch = pipeline.run_steps(part, priors, [POLISH]).patch
            # The scored examples are added after training, so that no step has read them.
            examples = self.scored_examples
            split = replace(part.data, unlabeled=examples, test_count=len(examples))
            fitted.append((replace(part, data=split), patch))
        return predict_test_outputs(fitted)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    for name in ("model", "train", "test", "scored"):
        parser.add_argument(name)
    parser.add_argument("cases", metavar="CASE", nargs="+")
    parser.add_argument("-S", dest="overrides", action="append", default=[], help="for all cases")
    options = parser.parse_args()
    config = RepairConfig().with_settings(parse_overrides(options.overrides))
    intact = open_source(options.model, config.model.revision)
    scored = load_dataset(intact, options.scored, None, config)
    bench = Bench(intact, options.train, options.test, scored, config)
    print("| Case | State | Macro-F1 | Agreement with intact |\n|---|---|---|---|")
    bench.print_row("", "intact", bench.intact_outputs)
    for case_text in options.cases:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as temporary_directory:
            bench.run(case_text, Path(temporary_directory, "damaged"))


if __name__ == "__main__":
    with run_as_program():
        main()

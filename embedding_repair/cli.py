"""The `embedding-repair` command."""

import json
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option, Typer

import embedding_repair as library
from embedding_repair.console import format_damage, format_steps
from embedding_repair.core.utils.log import logger
from embedding_repair.core.utils.memory import enable_huge_pages
from embedding_repair.core.utils.program import CHECK_FAILED_EXIT_CODE, run_as_program

app = Typer(
    help="Repair a transformer whose token-embedding rows are damaged.",
    epilog="Exit codes: 0 success, 1 --check failed, 2 invalid input or OS error, 130 interrupted.",
    context_settings={"help_option_names": ["-h", "--help"]},
    add_completion=False,
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)

Model = Annotated[
    str, Argument(metavar="MODEL", help="A Hugging Face Hub name or a model directory.")
]
Overrides = Annotated[
    list[str] | None,
    Option(
        "-S",
        "--set",
        metavar="KEY=VALUE",
        help="Override a setting, as in -S polish.epochs=2. The repository's params.yaml lists "
        "every key with its default. May be repeated.",
    ),
]
OutputDirectory = Annotated[Path, Option("--out", metavar="DIR", help="The directory to create.")]
Donor = Annotated[
    str | None, Option("--donor", metavar="MODEL", help="A healthy model, such as its base.")
]
AsJson = Annotated[bool, Option("--json", help="Print JSON instead of lines.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace an earlier result at --out.")]


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"embedding-repair {library.__version__}")
        raise Exit


@app.callback()
def add_global_options(
    version: Annotated[
        bool, Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Typer attaches options to the top-level command through a callback."""


@app.command()
def detect(
    model: Model,
    donor: Donor = None,
    as_json: AsJson = False,
    check: Annotated[bool, Option("--check", help="Exit with 1 if a row is broken.")] = False,
    overrides: Overrides = None,
) -> None:
    """Summarize the broken rows, or list them all with --json. Changes nothing."""
    damage = library.detect(model, donor=donor, settings=_parse_settings(overrides))
    if as_json:
        rows = {"broken": [*map(asdict, damage.broken)], "suspect": [*map(asdict, damage.suspect)]}
        result = {"vocabulary_size": damage.vocabulary_size, **rows, "warnings": damage.warnings}
        print(json.dumps(result))
    else:
        _print_escaped(format_damage(damage))
    if check and damage.broken:
        raise Exit(CHECK_FAILED_EXIT_CODE)


@app.command()
def run(
    model: Model,
    out: OutputDirectory,
    train: Annotated[
        list[Path] | None, Option(metavar="FILE", help="Labelled texts. May be repeated.")
    ] = None,
    test: Annotated[Path | None, Option(metavar="FILE", help="Unlabelled texts to label.")] = None,
    texts: Annotated[Path | None, Option(metavar="FILE", help="Plain text to learn from.")] = None,
    donor: Donor = None,
    recipe: Annotated[
        str, Option(metavar="NAME", help="Start from a published recipe.")
    ] = "default",
    check: Annotated[
        bool,
        Option("--check", help="Exit with 1 if the result is still poor. It is written anyway."),
    ] = False,
    overrides: Overrides = None,
    overwrite: Overwrite = False,
) -> None:
    """Repair a model, with or without texts. Writes DIR/model and DIR/report.html."""
    settings = _parse_settings(overrides)
    result = library.repair(
        model,
        train=train or None,
        test=test,
        texts=texts,
        donor=donor,
        out=out,
        overwrite=overwrite,
        recipe=recipe,
        settings=settings,
    )
    if table := format_steps(result.rows_by_step, result.verdict):
        logger.info(f"\n{table}\n")
    file_names = sorted(path.name for path in out.expanduser().iterdir())
    logger.info(f"Wrote to {out}: {', '.join(file_names)}")
    if check and result.verdict.is_poor:
        raise Exit(CHECK_FAILED_EXIT_CODE)


@app.command()
def predict(
    model: Model,
    file: Annotated[
        Path, Argument(metavar="FILE", help="CSV, TSV, Excel, JSON, Parquet, CoNLL or plain text.")
    ],
    out: Annotated[
        Path, Option(metavar="FILE", help="The .csv, .jsonl or .parquet file to create.")
    ],
    probabilities: Annotated[
        bool, Option("--probabilities", help="Add a column per class.")
    ] = False,
    overrides: Overrides = None,
    overwrite: Overwrite = False,
) -> None:
    """Write the model's answer for every text in a file."""
    count = library.predict_file(
        model,
        file,
        out,
        probabilities=probabilities,
        overwrite=overwrite,
        settings=_parse_settings(overrides),
    )
    logger.info(f"Wrote {count:,} predictions to {out}")


@app.command()
def compare(
    model: Model,
    reference: Annotated[str, Argument(metavar="REFERENCE", help="The model to measure against.")],
    texts: Annotated[Path, Option(metavar="FILE", help="The texts that both models read.")],
    as_json: AsJson = False,
    overrides: Overrides = None,
) -> None:
    """Measure how closely one model's outputs follow another's."""
    metrics = library.compare(model, reference, texts, settings=_parse_settings(overrides))
    lines = [f"{name.replace('_', ' ')}: {value:.6g}" for name, value in metrics.items()]
    print(json.dumps(metrics) if as_json else "\n".join(lines))


@app.command()
def apply(
    model: Model,
    patch: Annotated[Path, Argument(metavar="PATCH", help="A repair's patch.safetensors.")],
    out: OutputDirectory,
    overrides: Overrides = None,
) -> None:
    """Rebuild a repaired model from the damaged one and its row patch."""
    library.apply_patch(model, patch, out, settings=_parse_settings(overrides))
    logger.info(f"Wrote the repaired model to {out}")


@app.command()
def damage(
    model: Model,
    out: OutputDirectory,
    share: Annotated[float, Option(help="The fraction of rows to zero.")] = 0.4,
    seed: Annotated[int, Option(help="The random seed.")] = 23,
    special: Annotated[bool, Option(help="Zero [CLS] and [SEP] too, or spare them.")] = True,
    tables: Annotated[str, Option(help="Which tables to break: input, output or all.")] = "input",
    overrides: Overrides = None,
    overwrite: Overwrite = False,
) -> None:
    """Copy a model with some rows zeroed, for benchmarks and exercises."""
    zeroed = library.simulate_damage(
        model,
        out,
        share=share,
        seed=seed,
        break_special=special,
        tables=tables,
        overwrite=overwrite,
        settings=_parse_settings(overrides),
    )
    logger.info(f"Wrote a copy with {len(zeroed):,} rows zeroed to {out}")


def _print_escaped(text: str) -> None:
    """Tokens may have characters that the terminal's encoding lacks."""
    encoding = sys.stdout.encoding
    print(text.encode(encoding, "backslashreplace").decode(encoding))


def _parse_settings(overrides: list[str] | None) -> dict[str, object]:
    if not overrides:
        return {}

    from embedding_repair.config import RepairConfig, parse_overrides

    settings = parse_overrides(overrides)
    # Checked here too, so that a typo does not wait for torch to load.
    RepairConfig().with_settings(settings)
    return settings


def main() -> None:
    enable_huge_pages()
    with run_as_program():
        app()

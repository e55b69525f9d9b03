"""The arguments, the output and the exit codes. `commands` does the work."""

import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from bidroute_cli.folder import staged
from bidroute_cli.tables import Columns

if TYPE_CHECKING:
    from bidroute import Comparison

FAILED, NOT_GOOD_ENOUGH = 1, 3  # typer exits with 2 for a wrong command line.

Data = Annotated[
    str,
    Argument(
        help="A few hundred samples or more: a CSV, TSV, JSON Lines, Parquet or text file, a "
        "folder of images or audio, or a data set's name on the hub."
    ),
]
Column = Annotated[
    list[str] | None,
    Option(help="The name or number of the column with the samples. Give two for pairs of texts."),
]
Header = Annotated[
    bool | None, Option(help="Whether a table's first line names its columns, if that is unclear.")
]
Json = Annotated[bool, Option("--json", help="Print the report as JSON.")]

app = typer.Typer(
    help="Make a trained model faster, within a limit on the quality that it loses.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"bidroute {metadata.version('bidroute')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, Option("--version", help="Print the version and exit.", callback=_print_version)
    ] = False,
) -> None:
    """The options that come before a command."""


def _share(value: float) -> float:
    if not 0 < value < 1:
        raise typer.BadParameter("it is a share between 0 and 1, such as 0.01 for 1%")
    return value


@app.command()
def speed_up(
    model: Annotated[str, Argument(help="A model's name on the hub, or its folder.")],
    data: Data,
    output: Annotated[Path, Option(help="A new folder for the model, its report and its card.")],
    max_loss: Annotated[
        float, Option(help="The share of the quality that may be lost.", callback=_share)
    ] = 0.01,
    column: Column = None,
    header: Header = None,
    task: Annotated[
        str | None,
        Option(
            help='"embeddings", "reranking" or a pipeline\'s task. By default, the model\'s own.'
        ),
    ] = None,
    label: Annotated[
        list[str] | None, Option(help="A label for zero-shot classification. Give each once.")
    ] = None,
    batch_size: Annotated[int, Option(min=1, help="The one that you will serve.")] = 8,
    max_new_tokens: Annotated[int, Option(min=1, help="For a model that writes text.")] = 32,
    time_limit: Annotated[float, Option(min=1, help="Seconds for the search.")] = 840,
    overwrite: Annotated[
        bool, Option("--overwrite", help="Replace a folder that this command wrote.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Find the fastest setting that is good enough, and save the model at it.

    It exits with 3, and writes nothing, if no such setting is clearly faster.
    """
    with _reporting(), staged(output, overwrite) as folder:
        from bidroute_cli import commands

        use = commands.Use(task, label or [], batch_size, max_new_tokens)
        columns = Columns(column or [], header)
        report = commands.speed_up(model, data, columns, use, max_loss, time_limit, folder, output)
    _finish(report, as_json, good=report.chosen is not report.rows[0], shown=True)


@app.command()
def compare(
    folder: Annotated[Path, Argument(help="One that speed-up wrote.")],
    data: Data,
    column: Column = None,
    header: Header = None,
    as_json: Json = False,
) -> None:
    """Measure a saved model against the stock one, on other samples or another machine.

    It exits with 3 if the model loses more on these samples than speed-up was allowed.
    """
    with _reporting():
        from bidroute_cli import commands

        report, good = commands.compare(folder, data, Columns(column or [], header))
    _finish(report, as_json, good, shown=False)


@contextmanager
def _reporting() -> Iterator[None]:
    """Keep standard output for the report, and give bad input one line."""
    try:
        with redirect_stdout(sys.stderr):
            yield
    except (OSError, ValueError) as error:
        print(f"Error: {error}", *getattr(error, "__notes__", ()), sep="\n", file=sys.stderr)
        raise typer.Exit(FAILED) from error


def _finish(report: Comparison, as_json: bool, good: bool, shown: bool) -> None:
    """A report that was `shown` with the progress need not be on a terminal twice."""
    if as_json:
        print(json.dumps(report.to_dict()))
    elif not (shown and sys.stdout.isatty() and sys.stderr.isatty()):
        print(report)
    raise typer.Exit(0 if good else NOT_GOOD_ENOUGH)

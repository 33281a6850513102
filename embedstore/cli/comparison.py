"""Prints how the answers of several runs differ."""

from typing import TYPE_CHECKING, Any

import click

from embedstore.cli.output import one_line, percent, show_table

if TYPE_CHECKING:
    from embedstore import Comparison

MAX_ROWS_SHOWN = 10  # of the kinds of change, and of the changed images


def show_comparison(comparison: "Comparison") -> None:
    """Prints for each later run how many answers changed, the commonest changes, and some of the images."""
    for position, run in enumerate(comparison.runs.to_pylist()):
        if position:
            click.echo()
        click.echo(one_line(_headline(run)))
        if not run["changed"]:
            continue
        transitions = _rows_of(comparison.transitions, run["run"])
        images = _rows_of(comparison.images, run["run"])
        _show_changes(transitions, "count", "images")
        _show_changes(images, "path", "path")
        if len(images) > MAX_ROWS_SHOWN:
            click.echo(f"and {len(images) - MAX_ROWS_SHOWN:,} more, which --format json lists")


def _headline(run: dict[str, Any]) -> str:
    """Describes one run's changes in a sentence or two."""
    text = f"{run['run']} against {run['against']}: {run['changed']:,} of {run['images']:,} answers changed"
    if run["changed"]:
        text += f" ({percent(run['share'])})"
    if run["replaced"]:
        text += f", {run['replaced']:,} of them for a replaced file"
    if run["added"] or run["removed"]:
        text += f". {run['added']:,} images were added and {run['removed']:,} removed"
    return text + "."


def _rows_of(table: Any, run: str) -> Any:
    """Returns one run's rows of an Arrow table, without the column `run`."""
    return table.filter([name == run for name in table["run"].to_pylist()]).drop_columns("run")


def _show_changes(changes: Any, column: str, heading: str) -> None:
    """Prints the first rows of a table that starts with the two sides of a change, with one more of its columns."""
    sides = changes.column_names[:2]
    rows = []
    for change in changes[:MAX_ROWS_SHOWN].to_pylist():
        answers = ["(not accepted)" if change[side] is None else change[side] for side in sides]
        rows.append([*answers, change[column]])
    click.echo()
    show_table([*sides, heading], rows)

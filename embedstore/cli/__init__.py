"""Defines the command line. Each command parses its options, calls the library once and prints the result."""

import gc
import logging
import os
import signal
import sys

import click

from embedstore.cli import analyse, answer, encode, explore, moving, prototypes, search, teach, train
from embedstore.cli.output import StderrHandler, one_line
from embedstore.cli.tuning import tune_process
from embedstore.errors import EmbedstoreError, Locked, first_line

EXIT_LOCKED = 75  # EX_TEMPFAIL of sysexits.h: nothing is wrong, so try again later
EXIT_INTERRUPTED = 130  # what a shell reports for Ctrl-C


class OrderedGroup(click.Group):
    """Lists the commands in the order in which they were added, and not alphabetically."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)


@click.group(cls=OrderedGroup, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(package_name="embedstore")
def cli() -> None:
    """Classify, tag and search a collection of images without training.

    \b
      embedstore predict photos --class cat --class dog

    Or step by step, which also measures the accuracy:

    \b
      embedstore encode-images photos --out store --labels folders
      embedstore build-prototypes --store store --out index
      embedstore classify store --index index --out predictions.parquet
      embedstore evaluate predictions.parquet
    """


for module in (answer, encode, moving, prototypes, analyse, teach, search, explore, train):
    for command in vars(module).values():
        if isinstance(command, click.Command):
            cli.add_command(command)


def main() -> None:
    """Sets up logging and the process, runs the command in `sys.argv`, and exits."""
    log = logging.getLogger("embedstore")
    log.addHandler(StderrHandler())
    log.setLevel(logging.INFO)
    log.propagate = False
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    tune_process()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that a scheduler's SIGTERM acts like Ctrl-C
    status = run(sys.argv[1:])
    gc.freeze()  # or Python would look through all of torch's objects for cycles as it exits
    sys.exit(status)


def run(arguments: list[str]) -> int:
    """Runs a command and returns its exit status. A user's mistake prints one line, and a bug keeps its traceback."""
    try:
        return int(cli.main(arguments, "embedstore", standalone_mode=False) or 0)
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        return error.exit_code
    except click.ClickException as error:
        _show_error(error.format_message())
        return error.exit_code
    except click.Abort:
        _show_error("Interrupted. What was finished is saved, and the same command goes on from there.")
        return EXIT_INTERRUPTED
    except Locked as error:
        _show_error(str(error))
        return EXIT_LOCKED
    except EmbedstoreError as error:
        _show_error(str(error))
        return 1
    except OSError as error:
        _show_error(f"{error.filename}: {first_line(error)}" if error.filename else first_line(error))
        return 1


def _show_error(message: str) -> None:
    click.echo(f"Error: {one_line(message)}", err=True)

"""The `attngrad` command. Each module here has `add_arguments(parser)` and `run(arguments) -> exit status`."""

import argparse
import importlib
import io
import sys
from collections.abc import Sequence

from attngrad.cli.status import BAD_INPUT, INTERRUPTED

COMMANDS = {
    "run": "run attention forward and backward, and check it against the reference",
    "bench": "time attention beside the installed peers and the machine's limit",
    "check": "check a backward pass, and say what is wrong with it",
    "memory": "account for the memory of a training step, and say whether it fits",
    "train": "train a character-level GPT on a text file",
    "sample": "continue a prompt with a trained GPT",
    "lab": "open the lab in a browser",
}


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    if isinstance(sys.stdout, io.TextIOWrapper):  # a pipe or file on Windows has a code page, which lacks our signs
        sys.stdout.reconfigure(errors="backslashreplace")
    parser = argparse.ArgumentParser(prog="attngrad", description="The backward pass of attention.")
    parser.add_argument("--version", action=_ShowVersion, nargs=0, help="show the version and exit")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    try:
        for name, summary in COMMANDS.items():
            subparser = commands.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
            if name in argv[:1]:  # only the chosen command's imports are paid for
                command = importlib.import_module(f"attngrad.cli.{name}")
                command.add_arguments(subparser)
        arguments = parser.parse_args(argv)
        return command.run(arguments)
    except (ValueError, TypeError, OSError, MemoryError, ModuleNotFoundError) as error:
        print(f"attngrad: error: {error}", file=sys.stderr)
        return BAD_INPUT
    except KeyboardInterrupt:
        return INTERRUPTED


class _ShowVersion(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        from importlib.metadata import version

        print(f"attngrad {version('attngrad')}")
        parser.exit()

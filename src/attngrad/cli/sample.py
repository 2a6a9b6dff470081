"""`attngrad sample`."""

import argparse
from pathlib import Path

from attngrad.cli.display import print_json
from attngrad.cli.status import FINE
from attngrad.nn import Checkpoint
from attngrad.nn.checks import check_count
from attngrad.nn.text import normalized


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="DIR", help="a folder that `attngrad train` wrote")
    parser.add_argument("--prompt", default="", help="the text to continue (default: the start of a line)")
    parser.add_argument("--length", type=int, default=500, help="characters to add (default: %(default)s)")
    parser.add_argument("--temperature", type=float, default=0.8, help="0 takes the likeliest (default: %(default)s)")
    parser.add_argument("--top-k", type=int, metavar="K", help="draw from only the K likeliest characters")
    parser.add_argument("--seed", type=int, help="makes the sample repeatable")
    parser.add_argument("--json", action="store_true", help="print the result as JSON")


def run(arguments: argparse.Namespace) -> int:
    check_count("--length", arguments.length, lowest=0)
    check_count("--seed", arguments.seed or 0, lowest=0)
    saved = Checkpoint.load(arguments.folder)
    characters, prompt = saved.alphabet.characters, normalized(arguments.prompt)
    start = saved.alphabet.encode(prompt or ("\n" if "\n" in characters else characters[0]))
    tokens = saved.model().generate(
        start, arguments.length, temperature=arguments.temperature, top_k=arguments.top_k, seed=arguments.seed
    )
    if arguments.json:
        print_json({"prompt": prompt, "text": prompt + "".join(characters[token] for token in tokens)})
        return FINE
    print(prompt, end="", flush=True)
    for token in tokens:
        print(characters[token], end="", flush=True)
    print()
    return FINE

"""`bigru-rt convert`: a model file in this release's format, which the C library reads too."""

from __future__ import annotations

import argparse

from .. import load

HELP = "rewrite a model file in the present format, for the C library"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="the file to read")
    parser.add_argument("output", help="the file to write, which may be the same")


def run(args: argparse.Namespace) -> int:
    load(args.model, device="cpu").save(args.output)
    return 0

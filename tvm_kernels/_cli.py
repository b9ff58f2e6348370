"""The command line."""

import argparse
import importlib.util
import re
import sys
from collections.abc import Sequence
from pathlib import Path

from . import _hardware


def _pattern(text: str) -> str:
    try:
        return re.compile(text).pattern
    except re.error as error:
        raise argparse.ArgumentTypeError(f"{text!r} is no regular expression: {error}") from error


def _new_file(text: str) -> Path:
    if Path(text).is_dir() or not Path(text).parent.is_dir():
        raise argparse.ArgumentTypeError(f"{text} is not a file in an existing folder")
    return Path(text)


def _count(text: str) -> int:
    if not text.isdecimal() or not 1 <= int(text) <= 10000:
        raise argparse.ArgumentTypeError(f"{text!r} is not a count from 1 to 10000")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="tvm-kernels", description="Fused inference kernels.")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("info", help="versions, devices, architectures and instruction set")
    demo = commands.add_parser("demo", help="run every operator once, and show its kernel")
    commands.add_parser("check", help="test every back end of this machine, for a bug report")
    bench = commands.add_parser("bench", help="time the operators beside the installed peers")
    for command in (demo, bench):
        command.add_argument(
            "--device", choices=["cuda", "cpu"], help="by default the GPU, if there is one"
        )
    bench.add_argument(
        "filters",
        nargs="*",
        type=_pattern,
        help="regular expressions that a case's title must all match",
    )
    bench.add_argument(
        "--peers", type=_pattern, default="", help="a regular expression for the peers to run"
    )
    bench.add_argument(
        "--sweep", type=_count, metavar="N", help="time N random cases instead, and show the worst"
    )
    bench.add_argument("--seed", type=int, default=0, help="of the sweep's cases")
    bench.add_argument("--json", type=_new_file, metavar="FILE", help="write all figures there")
    bench.add_argument("--markdown", type=_new_file, metavar="FILE", help="write the tables there")
    bench.add_argument(
        "--plot", type=_new_file, metavar="FILE", help="draw a chart there (.png or .svg)"
    )
    return parser


def _print_info() -> None:
    for name, value in _hardware.describe().items():
        print(f"{name:16}{value}")


def _run_bench(arguments: argparse.Namespace, device: str) -> int:
    for module in ["torch", *["matplotlib"] * bool(arguments.plot)]:
        if importlib.util.find_spec(module) is None:
            sys.exit(f"bench needs {module}: install tvm_kernels' extra `bench`")
    from . import _bench

    files = (arguments.json, arguments.plot, arguments.markdown)
    return _bench.main(
        device, arguments.filters, arguments.peers, *files, arguments.sweep, arguments.seed
    )


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    if arguments.command == "info":
        _print_info()
        return 0
    from . import _selftest

    gpus, problem = _hardware.gpus()
    if arguments.command == "check":
        _print_info()
        print()
        return _selftest.check(len(gpus))
    device = arguments.device or ("cuda" if gpus else "cpu")
    if device == "cuda" and not gpus:
        sys.exit(f"tvm-kernels: {problem}")
    if arguments.command == "bench":
        return _run_bench(arguments, device)
    print(f"On {gpus[0] if device == 'cuda' else _hardware.cpu_name()}")
    if problem:
        print(f"(No GPU is used: {problem}.)")
    return _selftest.demo(0 if device == "cuda" else None)

"""The ``safe-ml`` command."""

from __future__ import annotations

import argparse
import sys

from safe_ml import __version__
from safe_ml._core.settings import SettingError

BAD_USAGE = 2


def main() -> int:
    parser = _parser()
    words = sys.argv[1:]
    try:
        # Everything after "run" and its flag belongs to the command, so argparse must not see it.
        report = words[1:2] == ["--report"]
        command = words[1 + report :]
        if words[:1] == ["run"] and command[:1] not in ([], ["-h"], ["--help"]):
            from safe_ml._cli.run import run

            run(command, report=report)
        options = parser.parse_args(words)
        if options.command == "doctor":
            from safe_ml._cli.doctor import doctor

            return doctor(as_json=options.json)
        from safe_ml._cli.explain import explain

        return explain(options.logs or ["-"], as_json=options.json)
    except (SettingError, OSError) as error:
        print(f"safe-ml: {error}", file=sys.stderr)
        return BAD_USAGE


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="safe-ml",
        description="Removes resource crashes from TensorFlow, tensorflow-io, Keras, MXNet and PyTorch.",
    )
    parser.add_argument("--version", action="version", version=f"safe-ml {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    run = commands.add_parser(
        "run",
        help="run a program, and every Python that it starts, with the fixes on",
        usage="safe-ml run [--report] COMMAND [ARGS ...]\n"
        "       safe-ml run [--report] [PYTHON OPTIONS] (SCRIPT | -m MODULE | -c CODE) [ARGS ...]",
        description="Takes any command, or the same arguments as python, and ends with its status.",
    )
    run.add_argument("--report", action="store_true", help="show each decision, and the peaks at the end")
    run.add_argument("COMMAND", help="a Python script, or a program such as pytest or torchrun")
    doctor = commands.add_parser(
        "doctor",
        help="say which faults apply here, and why",
        epilog="Exit status: 0 no fault applies; 1 some do, and safe_ml fixes them all; 2 bad usage or "
        "setting; 3 something needs mending by hand.",
    )
    explain = commands.add_parser(
        "explain",
        help="name the cause and the fix of the crashes in logs",
        epilog="Exit status: 0 a crash was recognised; 1 none was; 2 bad usage or an unreadable log.",
    )
    explain.add_argument("logs", nargs="*", metavar="LOG", help="files or folders; standard input by default")
    for command in (doctor, explain):
        command.add_argument("--json", action="store_true", help="print JSON instead of text")
    return parser

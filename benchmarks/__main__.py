"""`python -m benchmarks`: measure the systems one after another and print the comparison."""

import json
import os
import platform
import signal
import sys
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from benchmarks.chart import throughput_chart
from benchmarks.comparison import measure
from benchmarks.report import report
from benchmarks.systems import SYSTEMS


def main(
    systems: Annotated[list[str] | None, typer.Argument(help=f"Any of {', '.join(SYSTEMS)}. Default: all.")] = None,
    seconds: Annotated[float, typer.Option(min=1, max=300, help="Length of the throughput and latency phases.")] = 15,
    json_file: Annotated[Path | None, typer.Option("--json", help="Also save the figures in this file.")] = None,
    chart: Annotated[Path | None, typer.Option(help="Also draw the throughputs in this SVG file.")] = None,
) -> None:
    """Measure Callyard and its peers side by side. Exits with 1 if any answer was wrong or missing.

    The peers are installed on first use, with uv and micromamba. Set CALLYARD_BROKERS to use a Kafka of your own.
    """
    if unknown := set(systems or ()) - SYSTEMS.keys():
        raise typer.BadParameter(f"no system is called {min(unknown)!r}; choose from {', '.join(SYSTEMS)}")
    for ending in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(ending, signal.default_int_handler)  # unwind as for Ctrl-C, which stops every process

    results = {name: measure(SYSTEMS[name], seconds, partial(_announce, name)) for name in systems or SYSTEMS}

    print(report(results))
    if chart:
        chart.write_text(throughput_chart(list(results.values())))
    if json_file:
        machine = {"platform": platform.platform(), "cores": os.cpu_count(), "python": platform.python_version()}
        figures = {name: asdict(result) for name, result in results.items()}
        json_file.write_text(json.dumps({"machine": machine, "seconds": seconds, "systems": figures}, indent=2) + "\n")
    if any(result.problems for result in results.values()):
        raise typer.Exit(1)


def _announce(system: str, phase: str) -> None:
    print(f"{system}: {phase}", file=sys.stderr)


if __name__ == "__main__":
    typer.run(main)

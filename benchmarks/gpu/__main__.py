"""Checks the GPU path, tries it under mixed traffic, and times and profiles it. Exits 1 if anything fails."""

import multiprocessing
import os
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import click
import torch

from benchmarks.gpu import plan
from benchmarks.gpu.results import Result, Speed, Unfinished, is_fault, side_by_side
from benchmarks.gpu.steps import Step, results_of
from saltgate.engine.devices.gpus import why_unusable
from saltgate.engine.kernels.selection import select_kernels

_STEP_SHARE = 0.2  # of the run's time, so that one step which hangs leaves time for the others
_BYTES_A_CHECK = 8 * 10**9


@click.command(help=__doc__)
@click.option(
    "--only", multiple=True, help="Only the steps with this in their names, such as 'right' or 'fast: 8B'."
)
@click.option("--minutes", default=9.5, show_default=True, help="When to stop. A step gets a fifth at most.")
@click.option(
    "--output", type=Path, default="gpu-results", show_default=True, help="For the report and profiles."
)
def main(only: tuple[str, ...], minutes: float, output: Path) -> None:
    began = time.monotonic()
    if (problem := why_unusable()) or not torch.cuda.is_available():
        raise click.ClickException(problem or "torch finds no GPU")
    has_fp8 = select_kernels("triton", torch.device("cuda"), threads=1).has_fp8
    untimed, timed = (
        [step for step in steps if any(word in step.name for word in only or [""])]
        for steps in (plan.untimed_steps(has_fp8=has_fp8), plan.timed_steps(output, has_fp8=has_fp8))
    )
    if not untimed + timed:
        raise click.BadParameter("no step has that in its name", param_hint="--only")
    multiprocessing.set_forkserver_preload([plan.__name__])
    output.mkdir(parents=True, exist_ok=True)
    results: list[tuple[str, Result]] = []

    with (output / "report.txt").open("w", buffering=1) as report:

        def say(text: str) -> None:
            click.echo(text)
            report.write(f"{text}\n")

        def run(step: Step) -> None:
            for result in results_of(
                step, min(60 * minutes * _STEP_SHARE, began + 60 * minutes - time.monotonic())
            ):
                results.append((step.name, result))
                say(f"{time.monotonic() - began:4.0f} s  {step.name}: {result}")

        say(plan.describe_machine())
        fitting = torch.cuda.get_device_properties().total_memory // _BYTES_A_CHECK
        with ThreadPoolExecutor(max(1, min(fitting, len(os.sched_getaffinity(0))))) as threads:
            list(threads.map(run, untimed))
        for step in timed:
            run(step)
        failed = dict.fromkeys(name for name, result in results if is_fault(result))
        unfinished = [name for name, result in results if isinstance(result, Unfinished)]
        say(f"\n{side_by_side([result for _, result in results if isinstance(result, Speed)])}\n")
        say(f"Failed: {'; '.join(failed) or 'none'}\nUnfinished: {'; '.join(unfinished) or 'none'}")
    raise SystemExit(bool(failed) or any(not name.startswith(("fast", "peer")) for name in unfinished))


if __name__ == "__main__":
    main()

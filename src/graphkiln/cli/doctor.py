"""`graphkiln doctor`."""

from __future__ import annotations

import typer

from graphkiln.cli.reports import print_json, print_line, print_table
from graphkiln.cli.shared_options import Json

_LONGEST_PROBLEM = 400  # characters; a compiler's error can hold a whole kernel


def doctor(json: Json = False) -> None:
    """Describe this machine, check each kind of kernel on it, and write a block for a bug report."""
    from graphkiln.diagnostics.health import problem_with, survey
    from graphkiln.diagnostics.specimens import SPECIMENS

    facts, targets = survey()
    if not json:  # first, and each check by name before it runs, in case a driver ends the process
        print_table(facts.items())
    problems: dict[str, dict[str, str | None]] = {target: {} for target in targets}
    for target, found in problems.items():
        if not json:
            typer.echo()
        for kind in SPECIMENS:
            if not json:
                typer.echo(f"{target}  {kind:24}", nl=False)
            found[kind] = problem_with(kind, target)
            if not json:
                typer.echo("FAILS" if found[kind] else "ok")
    if json:
        print_json({"machine": facts, "problems": problems})
    else:
        _print_report(facts, problems)
    if any(any(found.values()) for found in problems.values()):
        raise typer.Exit(1)


def _print_report(facts: dict[str, str], problems: dict[str, dict[str, str | None]]) -> None:
    typer.echo("\nTo report a fault, paste this:\n\n```")
    print_table(facts.items())
    for target, found in problems.items():
        failures = {kind: problem for kind, problem in found.items() if problem}
        print_line(f"{target}: {len(found) - len(failures)} of {len(found)} kinds of kernel agree with ref")
        for kind, problem in failures.items():
            print_line(f"  {kind}: {' '.join(problem.split())[:_LONGEST_PROBLEM]}")
    typer.echo("```")

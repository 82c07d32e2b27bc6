"""`graphkiln verify`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Any

import typer

from graphkiln.cli.feeds import Feeds
from graphkiln.cli.peers import PEERS
from graphkiln.cli.reports import describe_inputs, print_json, print_line, print_table, type_of
from graphkiln.cli.subject import Json, Subject, with_option_groups
from graphkiln.errors import GraphkilnError


@with_option_groups
def verify(
    subject: Subject,
    feeds: Feeds,
    against: Annotated[
        str, typer.Option(help="ref (NumPy), onnxruntime, openvino, or an ONNX test_data_set folder.")
    ] = "ref",
    atol: Annotated[
        float | None, typer.Option(min=0, help="By default, 0.1% of the output's largest magnitude.")
    ] = None,
    rtol: Annotated[float, typer.Option(min=0, help="Added to --atol, for each element.")] = 1e-3,
    bisect: Annotated[
        bool, typer.Option("--bisect", help="On a difference, find the rewrite at fault.")
    ] = False,
    reduce: Annotated[
        Path | None,
        typer.Option(metavar="FOLDER", help="On a difference, write a small model that shows it."),
    ] = None,
    json: Json = False,
) -> None:
    """Check a model's answers. On a difference, name the first node that is wrong, and exit with 1."""
    from graphkiln.cli import datasets
    from graphkiln.cli.comparison import Tolerance
    from graphkiln.cli.diagnosis import Diagnosis, reference_outputs

    is_engine = against in ("ref", *PEERS)
    if not (is_engine or Path(against).is_dir()):
        raise GraphkilnError(f"--against takes ref, {', '.join(PEERS)} or a folder, not {against!r}")
    subject.check_outputs(reduce and reduce / "model.onnx")
    program, tolerance = subject.compile(), Tolerance(atol, rtol)
    if is_engine:
        inputs = feeds.for_program(program)
        actual = program.run(inputs)
        theirs = reference_outputs(against, subject, inputs)
        expected = {name: theirs[name] for name in actual}
    else:
        inputs, expected = datasets.read(Path(against), program.inputs, program.outputs)
        actual = program.run(inputs)
    outcomes = tolerance.compare(actual, expected)
    wrong = [name for name, outcome in outcomes.items() if outcome.problem]
    if not json:
        print_line(f"Inputs: {describe_inputs(inputs)}.")
        print_table(
            (name, type_of(actual[name]), f"largest error {x.largest_error:.2g}", x.problem or "ok")
            for name, x in outcomes.items()
        )
        print_line(f"{subject.target} {'differs from' if wrong else 'agrees with'} {against}.")
    findings: dict[str, Any] = {}
    if wrong and not subject.is_saved:
        diagnosis = Diagnosis(subject, against if is_engine else "ref", inputs, tolerance)
        for key, finding, sentence in diagnosis.findings(wrong[0], bisect=bisect, reduce=reduce):
            findings[key] = finding
            if not json:
                print_line(sentence)
    if json:
        outputs = {name: outcome._asdict() for name, outcome in outcomes.items()}
        print_json({"agrees": not wrong, "against": against, "outputs": outputs} | findings)
    if wrong:
        raise typer.Exit(1)

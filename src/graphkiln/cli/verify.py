"""`graphkiln verify`."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from graphkiln.cli.feeds import Feeds
from graphkiln.cli.reports import describe_inputs, print_json, print_line, print_table
from graphkiln.cli.shared_options import Json, ModelOptions, with_option_groups
from graphkiln.diagnostics.peers import PEERS
from graphkiln.errors import GraphkilnError
from graphkiln.support.text import first_few, type_of

if TYPE_CHECKING:
    from graphkiln.diagnostics.trials import Trials


@with_option_groups
def verify(
    model: ModelOptions,
    feeds: Feeds,
    against: Annotated[
        str, typer.Option(help="ref (NumPy), onnxruntime, openvino, or an ONNX test_data_set folder.")
    ] = "ref",
    atol: Annotated[
        float | None, typer.Option(min=0, help="By default, 0.1% of the output's largest magnitude.")
    ] = None,
    rtol: Annotated[float, typer.Option(min=0, help="Added to --atol, for each element.")] = 1e-3,
    rms_tol: Annotated[
        float | None,
        typer.Option(min=0, help="Judge floats by their RMS error, as a share of the largest magnitude."),
    ] = None,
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
    from graphkiln.diagnostics import datasets
    from graphkiln.diagnostics.comparison import Tolerance
    from graphkiln.diagnostics.roundings import may_round_to_bytes
    from graphkiln.diagnostics.trials import Trials, reference_outputs

    is_engine = against in ("ref", *PEERS)
    if not (is_engine or Path(against).is_dir()):
        raise GraphkilnError(f"--against takes ref, {', '.join(PEERS)} or a folder, not {against!r}")
    if model.skip_padding and against in PEERS:
        raise GraphkilnError(f"{against} does not make padding 0, so verify --skip-padding against ref")
    model.check_outputs(reduce and reduce / "model.onnx")
    program = model.compile()
    in_bytes = not model.is_saved and may_round_to_bytes(model.path)
    tolerance = Tolerance(atol, rtol, model.precision, rms_tol, in_bytes)
    if is_engine:
        inputs = feeds.for_program(program)
        actual = program.run(inputs)
        path = model.path if against == "ref" else model.onnx_path
        theirs = reference_outputs(against, path, inputs, model.shapes, skip_padding=model.skip_padding)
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
    trials, engine = None, against if is_engine else "ref"
    if wrong and not (model.is_saved or model.skip_padding):  # a part of a model may have no mask
        trials = Trials(model.path, model.shapes, model.options, engine, inputs, tolerance)
    tipped = trials.tipped_roundings(actual) if trials and is_engine else {}
    agrees = not wrong or (bool(tipped) and atol is None and rms_tol is None)  # a user's bound is kept to
    findings: dict[str, Any] = {"roundings": tipped} if tipped else {}
    if not json:
        print_line(f"{model.target} {'agrees with' if agrees else 'differs from'} {against}.")
        if tipped:
            print_line(f"No node is wrong: the outputs match once {against} rounds as {model.target} did.")
            print_line(f"Rounded otherwise: {first_few([f'{x} ({what})' for x, what in tipped.items()], 2)}.")
    if trials and not tipped:
        for key, finding, sentence in _findings(trials, wrong[0], bisect, reduce):
            findings[key] = finding
            if not json:
                print_line(sentence)
    if json:
        outputs = {name: outcome._asdict() for name, outcome in outcomes.items()}
        print_json({"agrees": agrees, "against": against, "outputs": outputs} | findings)
    if not agrees:
        raise typer.Exit(1)


def _findings(
    trials: Trials, output: str, bisect: bool, reduce: Path | None
) -> Iterator[tuple[str, Any, str]]:
    """Each finding's name and value for JSON, and a sentence that says it."""
    from graphkiln.diagnostics import bisection, reduction, surgery

    node = trials.surgeon.producers.get(output)
    if node is None or not trials.is_wrong(node):
        agreement = f"Computed alone, {output!r} agrees with {trials.engine}"
        yield "node", None, f"{agreement}, so no node is named. Try another --against."
        return
    node = bisection.first_wrong_node(trials, node)
    label = surgery.label_of(trials.surgeon.nodes[node])
    yield "node", label, f"The first node that diverges is {label}."
    if bisect:
        yield "rewrite", *bisection.faulty_rewrite(trials, node)
    if reduce:
        count = reduction.write_reduced(trials, node, reduce)
        yield "reduced", str(reduce), f"Wrote {reduce / 'model.onnx'}, of {count} node(s), and its test data."

"""`graphkiln vespa`: export a model as ranking expressions, evaluate them, and re-rank logged results."""

from __future__ import annotations

import json
import timeit
import warnings
from pathlib import Path
from typing import Annotated

import typer

from graphkiln.cli.shared_options import Several, pairs, sizes

app = typer.Typer(
    help="Turn ONNX models into Vespa ranking expressions, and run rank profiles.", no_args_is_help=True
)

Types = Annotated[
    Several,
    typer.Option("--type", metavar="FEATURE=TYPE", help="The type of a feature that no file declares."),
]
ProfileName = Annotated[str | None, typer.Option(help="Which of a schema's rank profiles.")]
Target = Annotated[str, typer.Option(help="cpu, or ref for the NumPy interpreter.")]
Threads = Annotated[int | None, typer.Option(help="By default, one for each core.")]


@app.command()
def export(
    model: Annotated[Path, typer.Argument(help="An ONNX file.")],
    folder: Annotated[Path, typer.Argument(help="The application package, new or existing.")],
    shapes: Annotated[
        Several, typer.Option("--shape", metavar="INPUT=1,16", help="Pin an input's axes.")
    ] = None,
    bind: Annotated[
        Several,
        typer.Option(
            metavar="INPUT=EXPRESSION",
            help="Read an input from an attribute, an expression, or scalar features in square brackets.",
        ),
    ] = None,
    types: Types = None,
    outputs: Annotated[Several, typer.Option("--output", help="Export only these outputs.")] = None,
    name: Annotated[
        str | None, typer.Option(help="The profile's name; by default, the model file's.")
    ] = None,
    schema: Annotated[str | None, typer.Option(help="The schema that gets the profile.")] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace files that exist.")] = False,
    check: Annotated[bool, typer.Option(help="Load the export, and compare it with the model.")] = True,
) -> None:
    """Write an ONNX model as a rank profile and its constant files."""
    from graphkiln import vespa

    with warnings.catch_warnings(action="ignore"):
        result = vespa.export(
            model,
            folder,
            {key: sizes(text) for key, text in pairs(shapes, "--shape").items()},
            bind=pairs(bind, "--bind"),
            inputs=pairs(types, "--type"),
            outputs=outputs or None,
            name=name,
            schema=schema,
            overwrite=overwrite,
            check=check,
        )
    typer.echo(f"Wrote {result.profile} and {len(result.files) - 1} other file(s)")
    for key, source in result.inputs.items():
        typer.echo(f"  input {key}: {source}")
    for key, function in result.outputs.items():
        typer.echo(f"  output {key}: function {function}")
    for warning in result.warnings:
        typer.echo(f"warning: {warning}", err=True)


@app.command("eval")
def evaluate(
    source: Annotated[str, typer.Argument(help="A .profile or .sd file, or an expression.")],
    inputs: Annotated[
        Several,
        typer.Option(
            "--input",
            metavar="FEATURE=VALUE",
            help="A number, a literal tensor, Vespa's JSON, or a .json or .npy file.",
        ),
    ] = None,
    features: Annotated[
        Path | None, typer.Option(help="A JSON object with a value for each feature.")
    ] = None,
    types: Types = None,
    outputs: Annotated[
        Several,
        typer.Option("--output", help="A phase, a function or an expression; by default, the phases."),
    ] = None,
    profile: ProfileName = None,
    batch: Annotated[
        Several, typer.Option(metavar="FEATURE", help="A feature that has a value for each document.")
    ] = None,
    time: Annotated[bool, typer.Option("--time", help="Also report how long a run takes.")] = False,
    target: Target = "cpu",
    threads: Threads = None,
) -> None:
    """Compute a rank profile or an expression, and print the results as Vespa's JSON."""
    from graphkiln.runtime.options import Options
    from graphkiln.vespa._evaluate import Evaluation, read_features, read_value

    given = read_features(features) if features else {}
    given |= {feature: read_value(text) for feature, text in pairs(inputs, "--input").items()}
    options = Options(target, threads)
    evaluation = Evaluation(
        source, given, pairs(types, "--type"), outputs or None, profile, batch or (), options
    )
    typer.echo(json.dumps(evaluation.results()))
    if time:
        runs, seconds = timeit.Timer(lambda: evaluation.program.run(evaluation.inputs)).autorange()
        typer.echo(f"{seconds / runs * 1e6:,.1f} microseconds a run, over {runs} runs", err=True)


@app.command()
def rerank(
    source: Annotated[Path, typer.Argument(help="A .profile or .sd file.")],
    result: Annotated[Path, typer.Argument(help="Vespa's result JSON, or JSON Lines of results.")],
    inputs: Annotated[
        Several, typer.Option("--input", metavar="FEATURE=VALUE", help="A feature of the query, as for eval.")
    ] = None,
    query: Annotated[
        Path | None, typer.Option(help="A JSON object of the query's features, or one for each result.")
    ] = None,
    types: Types = None,
    profile: ProfileName = None,
    recompute: Annotated[
        Several, typer.Option(metavar="FUNCTION", help="Compute it, though the hits have a value for it.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print a line of JSON for each hit.")] = False,
    target: Target = "cpu",
    threads: Threads = None,
) -> None:
    """Rank the hits of logged results again, and show each one's old and new score and place."""
    from graphkiln import vespa
    from graphkiln.vespa._evaluate import read_value
    from graphkiln.vespa.reranking.report import json_lines, table_lines
    from graphkiln.vespa.reranking.results import read_queries

    typed = {feature: read_value(text) for feature, text in pairs(inputs, "--input").items()}
    queries = [each | typed for each in (read_queries(query) if query else [{}])]
    hits = vespa.rerank(
        source,
        result,
        queries[0] if len(queries) == 1 else queries,
        name=profile,
        inputs=pairs(types, "--type"),
        recompute=recompute or (),
        target=target,
        threads=threads,
    )
    for line in (json_lines if as_json else table_lines)(hits):
        typer.echo(line)

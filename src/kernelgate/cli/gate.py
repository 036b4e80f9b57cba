"""The command that runs gates."""

from pathlib import Path
from typing import Annotated

import typer

from kernelgate.project import Project
from kernelgate.sandbox.engines import CHOICES

commands = typer.Typer()


@commands.command()
def gate(
    target: Annotated[str, typer.Argument(help="A target of ci/matrix.yaml, such as sm70.")],
    gates: Annotated[
        list[str] | None,
        typer.Argument(metavar="[GATE]...", help="Only these. All of the target's by default."),
    ] = None,
    python: Annotated[
        list[str] | None,
        typer.Option(metavar="X.Y", help="Only this Python. All that were built by default."),
    ] = None,
    torch: Annotated[
        list[str] | None,
        typer.Option(
            metavar="2.11.0+cu130", help="Only this build of torch. All that were built by default."
        ),
    ] = None,
    engine: Annotated[str, typer.Option(metavar="|".join(CHOICES), help="Where to run.")] = "auto",
    model: Annotated[
        list[Path] | None,
        typer.Option(metavar="FOLDER", help="A copy of a pinned model. Also KERNELGATE_MODEL."),
    ] = None,
    data: Annotated[
        Path | None, typer.Option(metavar="FOLDER", help="A copy of GSM8K. Also KERNELGATE_GSM8K.")
    ] = None,
) -> None:
    """Run a target's gates on its built wheels, and record the evidence."""
    from kernelgate.gates.run.downloads import Copies
    from kernelgate.gates.run.runner import gate_target

    project = Project.find()
    name = project.target_name(target)
    variants = project.variants(name, python or (), torch or ()) if python or torch else []
    raise typer.Exit(
        gate_target(project, name, gates or (), variants, engine, Copies.supplied(model or (), data))
    )

"""`kernelgate ci`: writes the workflows, and does their steps that talk to GitHub."""

from pathlib import Path
from typing import Annotated

import typer

from kernelgate.errors import Failed

commands = typer.Typer(
    name="ci", help="Write the GitHub workflows, and run their steps.", no_args_is_help=True
)


@commands.command()
def workflows(
    check: Annotated[
        bool, typer.Option("--check", help="Write nothing, and fail if one is out of date.")
    ] = False,
) -> None:
    """Generate the workflows again from ci/matrix.yaml and ci/policy.yaml."""
    from kernelgate.automation.workflows import outdated
    from kernelgate.files import write_atomic
    from kernelgate.project import Project

    project = Project.find()
    stale = outdated(project)
    if stale and check:
        raise Failed(
            f"Out of date: {', '.join(stale)}. Run `kernelgate ci workflows`, and commit the result."
        )
    for path, text in stale.items():
        write_atomic(project.root / path, text.encode())
    print(f"Wrote {', '.join(stale)}." if stale else "The workflows match the matrix and the policy.")


@commands.command()
def labels(target: str) -> None:
    """Print the labels to register the target's runner with."""
    from kernelgate.automation.workflows import runner_labels
    from kernelgate.project import Project

    project = Project.find()
    print(",".join(runner_labels(project, project.target_name(target))))


@commands.command()
def fetch_earlier(target: str) -> None:
    """Download the release that the target's speed gates compare with."""
    from kernelgate.automation import github
    from kernelgate.project import Project

    project = Project.find()
    tag = github.fetch_earlier(project, project.target_name(target))
    print(f"Fetched {tag}." if tag else f"{target} has no earlier release.")


@commands.command()
def assets(channel: str, folder: Path) -> None:
    """Lay out a promoted release's files for upload."""
    from kernelgate.automation import github
    from kernelgate.project import Project
    from kernelgate.verdict.candidate import channel_name

    project = Project.find()
    print(*github.write_assets(project, channel_name(project, channel), folder), sep="\n")


@commands.command()
def publish(channel: str, folder: Path) -> None:
    """Upload those files to GitHub, push the tag, and publish the release."""
    from kernelgate.automation import github
    from kernelgate.project import Project
    from kernelgate.verdict.candidate import channel_name

    project = Project.find()
    print(f"Published {github.publish(project, channel_name(project, channel), folder)}.")

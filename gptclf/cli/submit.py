"""The commands that send a run to a cluster, and follow it."""

import shlex
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from gptclf.cli import options
from gptclf.cli.settings import configured
from gptclf.progress import terminal

if TYPE_CHECKING:
    from gptclf.pipeline.submit import Cluster
    from gptclf.records.config import RunConfig

Url = Annotated[str, Option(metavar="URL", help="Ray's API, such as http://HOST:8265.")]


@configured
def submit(
    config: "RunConfig",
    address: Url,
    detach: Annotated[bool, Option("--detach", help="Print the job's id and return.")] = False,
    as_json: options.Json = False,
) -> None:
    """`run` as a job on a Ray cluster, with your files uploaded. Exits with the job's code.

    The token comes from $RAY_AUTH_TOKEN. Ctrl-C stops the job.
    """
    from gptclf.pipeline.submit import Cluster

    cluster = Cluster(address, terminal)
    job = cluster.submit(config)
    if detach:
        line = f"Submitted {job}. Next: gptclf attach {job} --address {shlex.quote(address)}"
        terminal.result([line], {"job": job}, as_json)
        return
    try:
        terminal.say(f"Submitted {job}")
        _follow(cluster, job, as_json)
    except KeyboardInterrupt:
        cluster.stop(job)
        terminal.say(f"Stopped {job}. The same command resumes its training")
        raise


def attach(
    job: Annotated[str, Argument(metavar="JOB", help="The id that `submit` printed.")],
    address: Url,
    as_json: options.Json = False,
) -> None:
    """Show a submitted job's log, and exit with its code. Ctrl-C leaves it running."""
    from gptclf.pipeline.submit import Cluster

    _follow(Cluster(address, terminal), job, as_json)


def _follow(cluster: "Cluster", job: str, as_json: bool) -> None:
    code, result = cluster.follow(job)
    ending = {0: "finished", 3: "was refused by the gate"}.get(code, "failed")
    terminal.result([f"The job {job} {ending}."], result | {"job": job}, as_json)
    raise typer.Exit(code)

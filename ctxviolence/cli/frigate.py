"""The `import-frigate` command."""

import shlex
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from ctxviolence.cli.console import print_stdout, print_table
from ctxviolence.support.logs import log_notes


def import_frigate_config(
    config: Annotated[Path, Argument(description="Frigate's config.yml.")],
    out: Annotated[Path, Option(description="The site file to write.")] = Path("site.toml"),
    recordings: Annotated[
        Path | None,
        Option(
            description="The directory on this machine that Frigate's container mounts as "
            "/media/frigate or /media/frigate/recordings. Default: the container's own path."
        ),
    ] = None,
    host: Annotated[
        str | None,
        Option(
            description="The name or IP address of Frigate's machine, for its restreams. "
            "Default: this machine."
        ),
    ] = None,
    role: Annotated[
        Literal["record", "detect"],
        Option(description="The input to watch. The detect input is usually cheaper to decode."),
    ] = "record",
    masks: Annotated[
        Literal["motion", "all", "none"],
        Option(
            description="The masks that become ignored areas; all adds the object masks that "
            "apply to people."
        ),
    ] = "motion",
    overwrite: Annotated[
        bool, Option("--overwrite", description="Replace the site file if it exists.")
    ] = False,
) -> None:
    """Write a site file from Frigate's configuration.

    It imports the cameras, masks and recordings, and opens no connection.
    """
    from ctxviolence.cameras.site.frigate_import import import_frigate

    result = import_frigate(
        config,
        out=out,
        recordings=recordings,
        host=host,
        role=role,
        masks=masks,
        overwrite=overwrite,
    )
    rows = [
        (name, "yes" if c.stream else "no", "yes" if c.recordings else "no", len(c.ignore))
        for name, c in result.site.cameras.items()
    ]
    print_table(("camera", "stream", "recordings", "ignored areas"), rows)
    log_notes(result.notes)
    check_command = shlex.join(["ctxviolence", "check", str(out)])
    print_stdout(f"Wrote {out}. Set its model and notify keys, and then run: {check_command}")

"""`fedcl schema`."""

import json
from typing import Annotated

import typer


def command(
    markdown: Annotated[
        bool, typer.Option("--markdown", help="Print every key as a page to read instead.")
    ] = False,
) -> None:
    """Print the JSON Schema of scenario files, for completion and checks in an editor."""
    from fedcl.scenario.json_schema import json_schema
    from fedcl.scenario.reference import reference

    if markdown:
        print(reference(json_schema(installed=False)), end="")
    else:
        print(json.dumps(json_schema(), indent=2))

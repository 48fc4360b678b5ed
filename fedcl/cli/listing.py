"""`fedcl list`."""

import json

from fedcl.cli.arguments import Json
from fedcl.cli.terminal import show, show_table


def command(as_json: Json = False) -> None:
    """List the scenarios, methods, strategies, learners, codecs and data sets."""
    from fedcl.client import LEARNERS
    from fedcl.data import SOURCES
    from fedcl.network import CODECS
    from fedcl.scenario.layers import Layer
    from fedcl.scenario.shipped import shipped_presets, shipped_scenarios
    from fedcl.strategies import STRATEGIES

    files = {"scenarios": shipped_scenarios(), "methods": shipped_presets()}
    kinds = {
        "strategies": STRATEGIES.names(),
        "learners": LEARNERS.names(),
        "codecs": CODECS.names(),
        "datasets": SOURCES.names(),
    }
    if as_json:
        print(json.dumps({group: list(names) for group, names in (files | kinds).items()}))
        return
    for group, paths in files.items():
        about = [(name, Layer.read(p).values.get("description", "")) for name, p in paths.items()]
        show_table([group, ""], about)
        show()
    for group, names in kinds.items():
        show(f"{group}: {', '.join(names)}")

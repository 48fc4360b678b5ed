"""fedcl's ServerApp and ClientApp, looking for their scenario in this folder."""

from pathlib import Path

from fedcl.runtimes.flower import build_apps

# Two plain assignments, because `flwr run` looks for these names in the source.
_apps = build_apps(Path(__file__).parent)
server = _apps[0]
client = _apps[1]

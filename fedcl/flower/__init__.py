"""fedcl inside a user's own Flower app. `docs/flower.md` is the manual.

`client` is the `ClientApp`. `strategy` is Flower's `Strategy` interface, and `server` plays
fedcl's own rounds behind it. `stock` goes the other way, and runs Flower's strategies in fedcl.
"""

from fedcl.flower.client import client_app
from fedcl.flower.models import build_model

__all__ = ["build_model", "client_app"]

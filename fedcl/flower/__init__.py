"""fedcl inside a user's own Flower app. `docs/flower.md` is the manual.

A node is a `fedcl.sites` site (`client`), whose data are the user's data sets (`node`). A
strategy's `start` (`entry`) plays the coordinator's rounds as Flower's loop calls them (`server`).
"""

from fedcl.flower.client import client_app
from fedcl.flower.models import build_model

__all__ = ["build_model", "client_app"]

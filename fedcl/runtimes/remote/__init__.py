"""Real sites behind any of Flower's grids: the coordinator's end, and a site's."""

from fedcl.runtimes.remote.deployment import Deployment
from fedcl.runtimes.remote.handler import SiteHandler
from fedcl.runtimes.remote.line import Line, Patience

__all__ = ["Deployment", "Line", "Patience", "SiteHandler"]

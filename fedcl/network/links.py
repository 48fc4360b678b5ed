"""Each client's link and device, and the simulated seconds that they cost."""

from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import field_validator, model_validator

from fedcl.core.errors import InputError, suggest
from fedcl.core.options import Options
from fedcl.network.distributions import PerClient, Spread, one_each
from fedcl.network.units import UNLIMITED, parse_latency, parse_rate, parse_speed

RATE = PerClient(parse_rate)
LATENCY = PerClient(parse_latency)
SPEED = PerClient(parse_speed)

PROFILES = {
    "lan": {"up": "1 Gbit/s", "down": "1 Gbit/s", "latency": "1 ms"},
    "broadband": {"up": "20 Mbit/s", "down": "100 Mbit/s", "latency": "15 ms"},
    "4g": {"up": "5 Mbit/s", "down": "20 Mbit/s", "latency": "50 ms"},
    "3g": {"up": "500 kbit/s", "down": "2 Mbit/s", "latency": "150 ms"},
}
"""Round figures of our own choosing, not measurements."""
_IDEAL = {"up": UNLIMITED, "down": UNLIMITED, "latency": "0 s"}


class Network(Options):
    """The clients' links. A value is one for all, a list with one per client, or a distribution."""

    profile: str | tuple[str, ...] | None = None
    """A typical link: `lan`, `broadband`, `4g` or `3g`, or a list with one per client. It supplies
    whichever of `up`, `down` and `latency` is not given. Set it to see what messages cost in
    simulated time."""
    up: Annotated[Spread, RATE] | None = None
    """The rate from a client to the server, such as `5 Mbit/s`. Lower it to make uploads take
    longer. By default it is the profile's, or unlimited."""
    down: Annotated[Spread, RATE] | None = None
    """The rate from the server to a client, such as `20 Mbit/s`. Lower it to make downloads take
    longer. By default it is the profile's, or unlimited."""
    latency: Annotated[Spread, LATENCY] | None = None
    """The one-way delay that each message adds, such as `50 ms`. Raise it to simulate distant
    clients. By default it is the profile's, or 0."""

    @model_validator(mode="before")
    @classmethod
    def _bare_profile(cls, given: Any) -> Any:
        if isinstance(given, str | list | tuple):
            return {"profile": cls._known_profiles(given)}
        return given

    @field_validator("profile", mode="before")
    @classmethod
    def _known_profiles(cls, given: Any) -> Any:
        if isinstance(given, list | tuple):
            return tuple(_profile(name, str(place)) for place, name in enumerate(given))
        return None if given is None else _profile(given)

    def spread(self, key: str, clients: int) -> Spread:
        """`up`, `down` or `latency`, as given or else as the profile has it."""
        given: Spread | None = getattr(self, key)
        if isinstance(self.profile, tuple):
            names = one_each(self.profile, clients, "network.profile")
            return tuple(PROFILES[name][key] for name in names) if given is None else given
        return (PROFILES[self.profile] if self.profile else _IDEAL)[key] if given is None else given


class Compute(Options):
    """The clients' devices."""

    examples_per_s: Annotated[Spread, SPEED] = UNLIMITED
    """How many examples a client trains on per simulated second: one number for all, a list with
    one per client, or a distribution. Make it differ to simulate stragglers."""


@dataclass(frozen=True)
class Links:
    """Each client's rates in bytes per second, latency in seconds, and examples per second."""

    up: list[float]
    down: list[float]
    latency: list[float]
    speed: list[float]

    @classmethod
    def draw(cls, network: Network, compute: Compute, clients: int, seed: int) -> "Links":
        """Draw each client's link and speed as the scenario describes them."""
        up, down, latency = (
            quantity.draw(network.spread(key, clients), clients, seed, f"network.{key}")
            for key, quantity in (("up", RATE), ("down", RATE), ("latency", LATENCY))
        )
        speed = SPEED.draw(compute.examples_per_s, clients, seed, "clients.compute.examples_per_s")
        return cls(up, down, latency, speed)

    def download_s(self, client: int, nbytes: int) -> float:
        """The seconds that a download of `nbytes` takes to reach this client."""
        return self.latency[client] + nbytes / self.down[client]

    def upload_s(self, client: int, nbytes: int) -> float:
        """The seconds that an upload of `nbytes` takes to reach the server."""
        return self.latency[client] + nbytes / self.up[client]

    def train_s(self, client: int, examples: int) -> float:
        """The seconds that this client takes to train on so many examples."""
        return examples / self.speed[client]


def _profile(name: object, key: str = "") -> str:
    if str(name).lower() not in PROFILES:
        raise InputError(f"unknown profile '{name}'. {suggest(name, PROFILES)}", key)
    return str(name).lower()

"""Which runtime was asked for, and with what."""

from collections.abc import Mapping
from typing import Any

from pydantic import Field, PositiveInt, ValidationError, field_validator

from fedcl.core.errors import InputError, suggest
from fedcl.core.options import Options

RuntimeChoice = str | Mapping[str, Any]
"""`local`, `ray`, or a mapping such as `{"kind": "ray", "workers": 4}`."""

_KINDS = ("local", "ray")


class RayOptions(Options):
    """Where Ray's workers run, how many there are, and what each of them reserves."""

    address: str | None = None
    """A running cluster to join, as HOST:PORT or `auto`. Set it to use several machines. By default
    a private Ray is started on this one."""
    workers: PositiveInt | None = None
    """How many workers to start, by default as many as fit. Lower it if memory runs out."""
    cpus: float = Field(default=1, ge=0.01)
    """The CPUs that each worker reserves. Raise it to give each worker more threads."""
    gpus: float | None = Field(default=None, ge=0, le=1)
    """The share of a GPU that each worker reserves. By default the workers divide the GPUs evenly,
    if the run is on one. Raise it to put fewer workers on each GPU."""

    @field_validator("address")
    @classmethod
    def _check_address(cls, address: str | None) -> str | None:
        # Ray would take `local` as a wish for a new head, started without our switches.
        if address is None or address == "local":
            return None
        host, _, port = address.rpartition(":")
        if address != "auto" and not (host and port.isdecimal() and 0 < int(port) < 1 << 16):
            raise InputError(f"expected HOST:PORT or auto, not {address!r}")
        if "/" in host:
            raise InputError(f"expected the head's HOST:PORT, not the URL {address!r}")
        return address

    @field_validator("cpus")
    @classmethod
    def _check_cpus(cls, cpus: float) -> float:
        if cpus > 1 and cpus % 1:
            raise InputError(f"above 1, Ray only deals out whole CPUs, not {cpus:g}")
        return cpus

    @property
    def threads(self) -> int:
        """The number of torch threads in each worker."""
        return max(1, int(self.cpus))


def ray_options(choice: RuntimeChoice) -> RayOptions | None:
    """Check a choice of runtime. Returns Ray's options, or None for the local runtime."""
    asked = choice if isinstance(choice, Mapping) else {"kind": choice}
    given = {key: value for key, value in asked.items() if value is not None}
    kind = given.pop("kind", "")
    if kind not in _KINDS:
        raise InputError(f"unknown runtime '{kind}'. {suggest(kind, _KINDS)}")
    if kind == "local":
        if given:
            raise InputError(f"--ray-{next(iter(given))} needs --runtime ray")
        return None
    try:
        return RayOptions.model_validate(given)
    except ValidationError as failure:
        first = failure.errors()[0]
        cause = first.get("ctx", {}).get("error")
        if isinstance(cause, InputError):
            raise InputError(f"--ray-{cause.key or first['loc'][0]}: {cause.message}") from None
        raise InputError(f"--ray-{first['loc'][0]}: {first['msg'].lower()}") from None

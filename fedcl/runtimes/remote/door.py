"""A site's audit log: one line of JSON for each message, written before the message is sent."""

import hashlib
import json
import os
from pathlib import Path
from typing import Any

from fedcl.core.errors import RunError
from fedcl.results.events import timestamp
from fedcl.results.folder import strict_json
from fedcl.runtimes.remote.protocol import Packet

AUDIT = "audit.jsonl"


def disclosure(packet: Packet) -> dict[str, Any]:
    """All that a packet tells its reader: its header in full, and each array's form and digest."""
    arrays = {
        f"{part}/{name}": {
            "shape": list(array.shape),
            "dtype": array.dtype,
            "bytes": len(array.data),
            "sha256": hashlib.sha256(array.data).hexdigest(),
        }
        for part, record in packet.parts.items()
        for name, array in record.items()
    }
    header = strict_json(packet.header.model_dump())
    return {"kind": packet.header.kind, "header": header, "arrays": arrays}


def log_message(folder: Path, packet: Packet, round: int | None) -> None:
    """Append a packet to the log in a site's state folder."""
    line = json.dumps({"time": timestamp(), "round": round} | disclosure(packet)) + "\n"
    try:
        with open(folder / AUDIT, "ab", opener=lambda name, f: os.open(name, f, 0o600)) as file:
            file.write(line.encode())
    except OSError as error:
        raise RunError(f"cannot write {folder / AUDIT}: {error.strerror}") from error

"""Own code that lets a test see, and end, the process in which a client trains."""

import os
from pathlib import Path

from fedcl import Learner


class Mortal(Learner):
    """In a Ray worker, takes the step that the name of a file in `folder` asks for."""

    folder: str

    def step_inputs(self, client):
        for order in Path(self.folder).glob(f"{client.id}-*"):
            action = order.name.partition("-")[2]
            if action == "raise":
                raise ValueError("a slip in own code")
            if action == "die-once":
                order.unlink()
            os._exit(1)
        return {}

"""The needs of the learners of a VAE."""

from fedcl.testing import Contract

VAE = {"data.binarize": True, "model": {"kind": "vae", "hidden": [12], "latents": 3}}

# The limits are so low that each client grows and rehearses within the checks' few steps.
CASES = {
    "curl": Contract(
        learner={"kind": "curl", "components": 3, "threshold": 1, "steps": 1}, overrides=VAE
    ),
    "vase": Contract(
        learner={"kind": "vase", "environments": 3, "tolerance": 0.5, "capacity": 2}, overrides=VAE
    ),
}

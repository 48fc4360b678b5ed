"""From a scenario to a finished simulation: `fedcl.run` and `fedcl.resume`."""

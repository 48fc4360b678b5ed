"""Who trains when, and when the server merges. None of it knows what a payload holds."""

from fedcl.schedule.boundaries import Timeline
from fedcl.schedule.participation import Participation
from fedcl.schedule.sampling import SAMPLERS, Candidates, Sampler
from fedcl.schedule.schedules import SCHEDULES, RoundRules, Schedule

__all__ = [
    "SAMPLERS",
    "SCHEDULES",
    "Candidates",
    "Participation",
    "RoundRules",
    "Sampler",
    "Schedule",
    "Timeline",
]

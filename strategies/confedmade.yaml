# Paul et al. 2024.
strategy: confedmade
learner: finetune
model: {kind: made, masks: shared}

# Li et al. 2020.
strategy: {kind: fedprox, mu: 0.01}
learner: finetune

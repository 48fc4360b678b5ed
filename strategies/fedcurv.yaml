# Shoham et al. 2019.
strategy: {kind: fedcurv, strength: 1.0}
learner: finetune

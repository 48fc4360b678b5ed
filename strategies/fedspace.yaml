# Shenaj et al. 2023.
strategy: fedspace
learner: finetune

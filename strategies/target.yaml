# Zhang et al. 2023.
strategy: target
learner: finetune

# McMahan et al. 2017.
strategy: fedavg
learner: finetune

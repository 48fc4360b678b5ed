# Yoon et al. 2021.
strategy: fedweit
learner: finetune

# Karimireddy et al. 2020.
strategy: scaffold
learner: finetune

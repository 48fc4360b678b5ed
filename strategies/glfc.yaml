# Dong et al. 2022.
strategy: glfc
learner: finetune

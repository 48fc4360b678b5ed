# After Petit et al. 2023. New rows stand in for old classes, by the means that were released.
strategy: mean-replay
learner: finetune

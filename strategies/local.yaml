# Each client alone, with no defence against forgetting.
strategy: local
learner: finetune

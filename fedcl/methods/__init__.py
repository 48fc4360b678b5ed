"""What a learner or strategy is written against. Nothing here imports the trainer."""

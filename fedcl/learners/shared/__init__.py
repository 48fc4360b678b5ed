"""Parts that several learners and strategies are built from."""

"""Scoring clients' models, and measuring what they hold and spend."""

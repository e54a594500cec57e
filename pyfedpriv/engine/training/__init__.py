"""Training on a plan: many copies side by side, or one under a user's own function."""

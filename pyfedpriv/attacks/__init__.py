"""Attacks. Each receives a task, updates and priors, and never the truth."""

"""The papers' experiments, and the study of defences."""

"""Cover: training data that hides the client's class."""

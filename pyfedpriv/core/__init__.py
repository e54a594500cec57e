"""What every other package builds on: errors, limits, seeds, devices, safe output, `Task` and `Update`."""

"""From settings to a tested wheel or library. pipeline.py has the steps, in order."""

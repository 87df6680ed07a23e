"""What a model costs in each format: in accuracy, in time and in memory."""

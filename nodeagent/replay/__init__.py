"""Around the replay of a trace: reading it, summing up the result, and drawing it."""

"""Sets a host up as a fleet's coordinator, or as one of its nodes."""

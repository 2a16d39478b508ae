"""Sends the same Ray job or cluster to a fleet, to KubeRay or to DGX Cloud."""

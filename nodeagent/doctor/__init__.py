"""Checks of a host's fitness to run jobs, each with its fix: what `nodeagent doctor` reports."""

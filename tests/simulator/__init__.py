"""Drives the real cores of the coordinator and the agents through faults, on made-up time.

The shells, the network and the supervisors are stand-ins. All chance comes from one seed.
"""

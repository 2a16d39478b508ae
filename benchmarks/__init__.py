"""Runs nodeagent and its peers on the same work, in turns, and prints medians, spread and ratios.

Each module of this package but `crowd` is a work. Its `run(bench)` yields rows, in a process, a folder and a network
and pid namespace of its own, so nothing that it starts can outlive it or reach the outside. It may also have a
`prepare()`, which runs before the seal and can download.
"""

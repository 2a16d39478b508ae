"""The inherited environment variables that would mislead Ray or a worker."""

from collections.abc import Collection, Mapping, MutableMapping

SEE_ALL_GPUS = "RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES"

# MPI aborts in a process that has these but that srun or mpirun did not start.
_LAUNCHER_PREFIXES = ("PMIX_", "PMI_", "MPI_", "OMPI_", "SLURM_")

# These describe one process or node, and come along when a script passes `env_vars=dict(os.environ)`.
_PER_PROCESS = {
    "CUDA_VISIBLE_DEVICES",
    "NODEAGENT_CODE_DIR",
    "NODEAGENT_GPU_UUIDS",
    "NODEAGENT_NODE",
    "NODEAGENT_PROGRESS_FILE",
    "NODEAGENT_SCRATCH_DIR",
    "RAY_CLIENT_MODE",
    "RAY_JOB_ID",
    "RAY_LD_PRELOAD",
    "RAY_RAYLET_PID",
    "RAY_USAGE_STATS_ENABLED",
    SEE_ALL_GPUS,
}


def in_job(environ: Mapping[str, str]) -> bool:
    """Whether an agent started this process or an ancestor."""
    return "NODEAGENT_JOB_ID" in environ


def drop_launcher_variables(environ: MutableMapping[str, str], keep: Collection[str] = ()) -> None:
    if in_job(environ):  # A job has only the variables that it asked for.
        return
    for name in [name for name in environ if name.startswith(_LAUNCHER_PREFIXES) and name not in keep]:
        del environ[name]


def transferable(env_vars: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in env_vars.items() if name not in _PER_PROCESS}

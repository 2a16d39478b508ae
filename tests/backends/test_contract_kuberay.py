from tests.backends import kuberay_world
from tests.backends.contract import *  # noqa: F403

backend = kuberay_world

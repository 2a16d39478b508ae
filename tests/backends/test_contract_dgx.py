from tests.backends import dgx_world
from tests.backends.contract import *  # noqa: F403

backend = dgx_world

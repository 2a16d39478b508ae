from tests.backends import fleet_world
from tests.backends.contract import *  # noqa: F403

backend = fleet_world

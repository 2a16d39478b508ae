"""Keeps the coordinator's own folder within its budgets."""

import asyncio
import logging
import shutil
import sqlite3

from nodeagent.config import CoordinatorConfig
from nodeagent.coordinator.admin import BACKUP_PREFIX
from nodeagent.coordinator.fleet import Fleet
from nodeagent.errors import NodeagentError

log = logging.getLogger(__name__)

_INTERVAL = 300.0


async def keep_house(fleet: Fleet, config: CoordinatorConfig) -> None:
    for interrupted in fleet.store.path.parent.glob(f"{BACKUP_PREFIX}*"):
        shutil.rmtree(interrupted, ignore_errors=True)
    while True:
        specs = [*(job.spec for job in fleet.core.jobs.values()), *fleet.core.prefetches.specs]
        try:
            fleet.save_busy_time()
            fleet.snapshots.evict(config.snapshot_budget, {spec.code.snapshot for spec in specs})
            while fleet.store.drop_log_ends(config.keep_log_ends):
                await asyncio.sleep(0)
        except (OSError, sqlite3.Error, NodeagentError) as error:
            log.warning("cannot keep house: %s", error)
        await asyncio.sleep(_INTERVAL)

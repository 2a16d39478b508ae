"""What the stand-ins for the operator and the kubelet share."""

import threading
import traceback
from datetime import UTC, datetime

from tests.backends.kuberay.control_plane import ApiError, events


def now():
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


class Loop:
    """Calls `reconcile` now and then, and after every change to the kinds in `WATCHES`, which `seen` mirrors."""

    WATCHES = ()

    def __init__(self, api):
        self.api, self.errors = api, []
        self.seen = {plural: {} for plural in self.WATCHES}
        self.wake, self.closed = threading.Event(), False
        self.thread = threading.Thread(target=self._run, daemon=True)

    def __enter__(self):
        for plural in self.WATCHES:
            threading.Thread(target=self._watch, args=[plural], daemon=True).start()
        self.thread.start()
        return self

    def __exit__(self, *error):
        self.closed = True
        self.thread.join()
        assert not self.errors, self.errors[0]

    def each(self, plural, reconcile):
        for resource in list(self.seen[plural].values()):
            try:
                reconcile(resource)
            except Exception as error:
                if not (isinstance(error, ApiError) and error.args[0] in (403, 404, 409)):  # Stale, or over a quota.
                    self.errors.append(traceback.format_exc())
                    print(self.errors[-1] if len(self.errors) < 3 else "", end="")

    def set_status(self, plural, resource, **changes):
        if any(resource.get("status", {}).get(key) != value for key, value in changes.items()):
            metadata = {"resourceVersion": resource["metadata"]["resourceVersion"]}
            path = f"{plural}/{resource['metadata']['name']}/status"
            self.api("PATCH", path, {"metadata": metadata, "status": changes})

    def _watch(self, plural):
        for event in events(self.api, plural):
            if event["type"] == "DELETED":
                self.seen[plural].pop(event["object"]["metadata"]["name"], None)
            elif event["type"] != "ERROR":
                self.seen[plural][event["object"]["metadata"]["name"]] = event["object"]
            self.wake.set()

    def _run(self):
        while not self.closed:
            self.wake.wait(0.2)
            self.wake.clear()
            self.reconcile()

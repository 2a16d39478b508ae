"""A worker class, in a module that costs its workers nothing to import."""

import os


class Counter:
    def pid(self):
        return os.getpid()

    def size(self, data=()):
        return len(data)

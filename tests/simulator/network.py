"""A connection between an agent and the coordinator."""

KEEPALIVE = 30.0


class Connection:
    """It drops, repeats, delays and reorders, and delivers even after it has broken.

    As on a real stream, a message that is lost means that the connection breaks: each end notices in its own time.
    """

    def __init__(self, world, agent, coordinator, session):
        self.agent, self.coordinator, self.session = agent, coordinator, session
        self.greeted = self.broken = False
        self._world, self._clock = world, world.clock

    def send(self, receive, message):
        clock, noise = self._clock, self._world.noise
        if self.agent.host.partitioned or clock.chance(noise / 4):
            self.break_within(KEEPALIVE)
            return
        for _ in range(1 + clock.chance(noise)):
            clock.within(20 if clock.chance(noise) else 0.05, receive, self, message)

    def break_within(self, seconds):
        if not self.broken:
            self.broken = True
            self.agent.within(seconds, self.agent.on_broken, self)
            self.coordinator.within(seconds, self.coordinator.on_broken, self)

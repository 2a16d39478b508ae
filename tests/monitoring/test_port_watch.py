import threading

from nodeagent.agent.port_watch import PortWatch
from nodeagent.doctor import infiniband
from tests.support.packages import write
from tests.support.waiting import until


def test_ports_follow_sysfs_and_are_left_out_once_a_read_has_hung(tmp_path):
    answering = threading.Event()
    answering.set()
    write(tmp_path, {"mlx5_0/ports/1/state": "4: ACTIVE\n"})
    watch = PortWatch(lambda: answering.wait() and infiniband.ports(tmp_path), interval=0.05)
    until(lambda: [port.active for port in watch.ports()] == [True])
    write(tmp_path, {"mlx5_0/ports/1/state": "1: DOWN\n"})
    until(lambda: [port.active for port in watch.ports()] == [False])
    answering.clear()
    until(lambda: not watch.ports())

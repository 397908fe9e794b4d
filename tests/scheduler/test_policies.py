import re
from pathlib import Path
from typing import get_args

from coordinator.config import schema
from coordinator.scheduler.policies import POLICIES
from coordinator.scheduler.scheduler import Scheduler
from tests.scheduler.rig import Rig, demand, fresh, instance
from tests.scheduler.test_queue import drain

GUIDE = Path(__file__).parents[2] / "docs/extending.md"


def test_the_settings_name_every_policy():
    assert set(get_args(schema.Policy)) == set(POLICIES)


def test_the_policy_in_the_guide_places_requests():
    names, fleet = {}, instance("a", 2)
    exec(re.search(r"## Add a policy.*?```python\n(.*?)```", GUIDE.read_text(), re.DOTALL)[1], names)
    rig, settings = Rig(fleet), schema.Scheduling()
    rig.scheduler = Scheduler(settings, rig.index, names["FewestSequences"](settings))
    rig.set_fleet(fleet)
    placed = [rig.place(demand(fresh(3)), key) for key in range(4)]
    rig.release(1)
    assert (rig.place(demand(fresh(3))).rank, placed[0].reason) == (placed[1].rank, "load")


def test_the_order_of_the_queue_can_be_replaced():
    rig = Rig(instance("a"))
    rig.scheduler = Scheduler(schema.Scheduling(), rig.index, order=lambda waiter: (-waiter.seconds,))
    rig.set_fleet(instance("a"))
    rig.learn().place(demand(fresh(1000)), "running")
    for blocks in (100, 300, 200):
        rig.place(demand(fresh(blocks)), blocks)
    assert drain(rig, "running") == [300, 200, 100]

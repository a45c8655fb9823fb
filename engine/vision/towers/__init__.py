"""The towers, by the type of their plans."""

from saltgate.engine.vision.families.idefics3 import Idefics3TowerPlan
from saltgate.engine.vision.plan import TowerPlan
from saltgate.engine.vision.towers.base import Tower
from saltgate.engine.vision.towers.idefics3 import Idefics3Tower

TOWERS: dict[type[TowerPlan], type[Tower]] = {Idefics3TowerPlan: Idefics3Tower}

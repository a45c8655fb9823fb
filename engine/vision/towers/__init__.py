"""The towers, by the type of their plans."""

from saltgate.engine.vision.families.gemma3 import Gemma3TowerPlan
from saltgate.engine.vision.families.idefics3 import Idefics3TowerPlan
from saltgate.engine.vision.families.qwen import Qwen3TowerPlan, Qwen25TowerPlan
from saltgate.engine.vision.plan import TowerPlan
from saltgate.engine.vision.towers.base import Tower
from saltgate.engine.vision.towers.gemma3 import Gemma3Tower
from saltgate.engine.vision.towers.idefics3 import Idefics3Tower
from saltgate.engine.vision.towers.qwen import Qwen3Tower, Qwen25Tower

TOWERS: dict[type[TowerPlan], type[Tower]] = {
    Gemma3TowerPlan: Gemma3Tower,
    Idefics3TowerPlan: Idefics3Tower,
    Qwen25TowerPlan: Qwen25Tower,
    Qwen3TowerPlan: Qwen3Tower,
}

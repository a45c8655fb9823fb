"""A limit that owners share fairly."""


class FairLimit:
    """Divides something that is held for a while, such as memory, among owners who come and go.

    An owner may hold three times what it leaves free. So one alone gets most of it, and never all. The last
    eighth is for owners who hold little, since a few greedy ones in a row would otherwise leave nothing.
    """

    def __init__(self, total: int) -> None:
        self._free = total
        self._reserve = total // 8
        self._little = max(2, total // 256)
        self._held: dict[str, int] = {}

    def room(self, owner: str) -> int:
        """How much more `owner` may take. Below 0 if it holds more than its share has become."""
        held = self._held.get(owner, 0)
        return max(min(self._little - held, self._free), (3 * (self._free - self._reserve) - held) // 4)

    def has_room(self, owner: str, amount: int) -> bool:
        return amount <= self.room(owner)

    def take(self, owner: str, amount: int) -> None:
        self._free -= amount
        if held := self._held.pop(owner, 0) + amount:
            self._held[owner] = held

    def give_back(self, owner: str, amount: int) -> None:
        self.take(owner, -amount)

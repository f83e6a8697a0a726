"""Who uses which page of KV memory. A page with cached blocks is reused last."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence

from model_runtime.cache.prefix_cache import PrefixCache


class PageAllocator:
    def __init__(self, total: int, prefixes: PrefixCache) -> None:
        self.users = [0] * total
        self._prefixes = prefixes
        self._empty = list(reversed(range(total)))
        self._idle: OrderedDict[int, None] = OrderedDict()  # cached and unused, the oldest first

    @property
    def free(self) -> int:
        return len(self._empty) + len(self._idle)

    def allocate(self) -> int:
        if self._empty:
            page = self._empty.pop()
        else:
            page, _ = self._idle.popitem(last=False)
            self._prefixes.forget(page)
        self.users[page] = 1
        return page

    def share(self, pages: Iterable[int]) -> None:
        users = self.users
        for page in pages:
            if not users[page]:
                self._idle.pop(page, None)
            users[page] += 1

    def release(self, pages: Sequence[int]) -> None:
        users = self.users
        for page in reversed(pages):  # so that a prefix outlives what follows it
            users[page] -= 1
            if not users[page]:
                if page in self._prefixes.pages:
                    self._idle[page] = None
                else:
                    self._empty.append(page)

    def touch(self, pages: Sequence[int]) -> None:
        """Makes cached pages the last to be reused."""
        self.share(pages)
        self.release(pages)

    def empty_cache(self) -> None:
        for page in list(self._prefixes.pages):
            self._prefixes.forget(page)
        self._empty += self._idle
        self._idle.clear()

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from model_runtime.step.shared_prefixes import find_tiles


def tiles_of(tables):
    sizes = np.array([len(table) for table in tables])
    blocks = np.concatenate(tables).astype(np.int32)
    tiles, common = find_tiles(blocks, sizes.cumsum() - sizes, sizes - 1)
    return tiles.tolist(), common.tolist()


def test_a_run_is_cut_into_tiles_that_share_what_all_their_rows_do():
    stem = list(range(9))
    tables = [[50, 51, 52, 53, 54], *([*stem, 100 + i] for i in range(18)), [*stem[:6], 200]]
    assert tiles_of(tables) == ([[1, 16], [17, 3]], [0] + [9] * 16 + [6] * 3)


def test_a_tile_has_two_rows_and_four_blocks_at_least():
    first, second = list(range(40)), list(range(40, 45))
    tables = [[*first, 100 + i] for i in range(17)] + [[*first[:3], 200, 201]]
    tables += [[*second[:count], 300 + count] for count in (4, 5)]
    assert tiles_of(tables) == ([[0, 16], [18, 2]], [40] * 16 + [0, 0, 4, 4])
    assert tiles_of(tables[16:18]) == ([], [0, 0])


@settings(deadline=None)
@given(st.lists(st.lists(st.sampled_from("aaaaab"), max_size=12), min_size=1, max_size=40))
def test_a_tile_never_claims_a_block_that_one_of_its_rows_lacks(rows):
    ids = {}
    names = [["".join(row[: i + 1]) for i in range(len(row))] + [n] for n, row in enumerate(rows)]
    tables = [[ids.setdefault(name, len(ids)) for name in row] for row in names]
    tiles, common = tiles_of(tables)
    covered = [row for first, count in tiles for row in range(first, first + count)]
    assert covered == [row for row, blocks in enumerate(common) if blocks]
    for first, count in tiles:
        for row in range(first, first + count):
            assert common[row] == common[first] < len(tables[row])
            assert tables[row][: common[row]] == tables[first][: common[row]]

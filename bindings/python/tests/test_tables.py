import numpy as np
import pytest
from support import SIZE, noise

import towline


@pytest.fixture
def tables(pair):
    here = towline.BlockTable().add(pair.local, np.arange(4) * 100, 10).add(pair.local, 7, 3)
    return here, towline.BlockTable().add(pair.remote, [50, 0], [10, 10])


def test_blocks_are_paired_by_index_each_way(pair, tables):
    assert [len(table) for table in tables] == [5, 2]
    assert pair.peer.write_indexed(*tables, np.array([3, 1]), [0, 1], notify="kv").wait() == 20
    expected = noise(2)
    expected[50:60], expected[:10] = pair.here[300:310], pair.here[100:110]
    assert (pair.there == expected).all()
    assert pair.far.notifications().get().payload == b"kv"

    pair.peer.read_indexed(*tables, [0, 2], 0).wait()
    assert (pair.here[:10] == expected[50:60]).all()
    assert (pair.here[200:210] == expected[50:60]).all()


@pytest.mark.parametrize(
    ("here", "there", "words"),
    [
        ([0, 5], [0, 1], "no index 5"),
        ([0, 1], 0, "one remote destination"),
        (0, 2, "no index 2"),
        ([0, 4], [0, 1], "has 3 bytes"),
        ([0], [0, 1], "differ in length"),
        ([-1], 0, "not -1"),
    ],
)
def test_a_bad_index_moves_nothing(pair, tables, here, there, words):
    with pytest.raises(towline.InvalidInputError, match=words):
        pair.peer.write_indexed(*tables, here, there).wait()
    assert (pair.there == noise(2)).all()


def test_a_table_keeps_to_one_side_and_is_unchanged_by_an_error(pair, tables):
    here, there = tables
    with pytest.raises(towline.InvalidInputError, match="block 1"):
        here.add(pair.local, [0, SIZE], 1)
    with pytest.raises(towline.InvalidInputError, match="not of both"):
        here.add(pair.remote, 0, 1)
    assert len(here) == 5
    with pytest.raises(towline.InvalidInputError, match="first table"):
        pair.peer.write_indexed(there, here, 0, 0)
    with pytest.raises(TypeError, match="BlockTable"):
        pair.peer.read_indexed(pair.local, there, 0, 0)

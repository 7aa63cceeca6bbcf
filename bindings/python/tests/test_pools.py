import asyncio

import numpy as np
import pytest
from support import SIZE, noise

import towline


@pytest.fixture
def pools(pair, tmp_path):
    (tmp_path / "p").write_bytes(noise(2))
    pair.listener.serve_pools(tmp_path)
    with pair.near.pools(pair.listener.address) as pools:
        yield pools


def test_only_what_is_committed_reaches_the_file(pair, pools, tmp_path):
    expected = noise(2)
    with pools.open("p", "read_write") as pool, pool.map(100) as mapped:
        assert (pool.nbytes, mapped.descriptor.nbytes) == (SIZE, SIZE - 100)
        pools.connection.write(pair.local, mapped.descriptor, 100, 0, SIZE - 100).wait()
        mapped.commit(np.array([0, 5000]), 10)
        mapped.commit(SIZE - 103)
        with pytest.raises(towline.Error, match="overlaps"):
            pool.map(0, 101)
        with pytest.raises(ValueError, match="2 offsets, but 1 lengths"):
            mapped.commit([0, 1], [1])
    for part in slice(100, 110), slice(5100, 5110), slice(-3, None):
        expected[part] = pair.here[part]
    assert (tmp_path / "p").read_bytes() == expected.tobytes()
    with pools.open("p") as pool:
        pools.connection.read(pair.local, pool.contents()).wait()
    assert (pair.here == expected).all()
    with pytest.raises(towline.NotFoundError, match="absent"):
        pools.open("absent")


def test_a_new_pool_is_filled_side_by_side_and_published(pair, pools, tmp_path):
    async def fill(client, pool, offset):
        async with await pool.map_async(offset, SIZE // 8) as mapped:
            await client.connection.write(pair.local, mapped.descriptor, offset, 0, SIZE // 8)
            await (mapped.commit_async() if offset else mapped.write_out_async())

    async def push():
        async with (
            await pair.near.pools_async(pair.listener.address) as client,
            await client.create_async("new", "1MiB") as pool,
        ):
            await asyncio.gather(*(fill(client, pool, at) for at in range(0, SIZE, SIZE // 8)))
            assert await client.list_async() == {"p": SIZE}
            await pool.publish_async()

    asyncio.run(push())
    assert pools.list() == {"new": SIZE, "p": SIZE}
    assert (tmp_path / "new").read_bytes() == pair.here.tobytes()


def test_a_server_ends_with_its_engine_or_its_interpreter(spawn, pair, pools, tmp_path):
    pool = pools.open("p", "write")
    pair.far.close()
    with pytest.raises(towline.Error):
        pool.map()
    source = """
    import sys, towline
    listener = towline.Engine().listen("127.0.0.1")
    listener.serve_pools(sys.argv[1])
    pools = towline.Engine().pools(listener.address)
    mapped = pools.open("p", "write").map()
    mapped.commit()
    """
    spawn(source, tmp_path).succeeds()

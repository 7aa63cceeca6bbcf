import asyncio
import gc
import os

import pytest
from support import SERVER, SIZE, noise

import towline


def test_a_hand_over_never_blocks_the_loop():
    async def main():
        async with towline.Engine() as decode, towline.Engine() as prefill:
            listener = await decode.listen_async("127.0.0.1")
            cache = bytearray(SIZE)
            async with decode.register(cache) as region, region.grant("write", name="kv"):
                arrival = asyncio.ensure_future(anext(decode.notifications()))
                peer = await prefill.connect_async(listener.address)
                remote = await peer.lookup_async("kv")
                assert await peer.write(prefill.register(noise(1)), remote, notify="1") == SIZE
                assert (await arrival).payload == b"1" and cache == noise(1).tobytes()
            assert await peer.published_async() == []
            assert (await listener.accept_async()).peer_id == prefill.id
            await peer.flush_async()
            await peer.disconnect_async()
        assert [type(news) async for news in decode.notifications()] in ([], [towline.PeerLost])

    asyncio.run(main())


def test_thousands_wait_at_once(pair):
    async def main():
        writes = (
            pair.peer.write(pair.local, pair.remote, at, at, 256) for at in range(0, SIZE, 256)
        )
        assert sum(await asyncio.gather(*writes)) == SIZE

    asyncio.run(main())
    assert (pair.there == noise(1)).all()


@pytest.mark.parametrize("seconds", [0, 0.05])
def test_cancelling_the_task_ends_the_transfer(pair, spawn, seconds):
    server = spawn(SERVER)
    peer = pair.near.connect(server.hear())
    remote = peer.lookup("kv")
    server.freeze()

    async def main():
        transfer = peer.read(pair.local, remote)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(transfer, seconds)
        assert transfer.done()
        with pytest.raises(towline.CancelledError):
            await transfer

    asyncio.run(main())
    server.thaw()
    peer.read(pair.near.alloc(SIZE), remote).wait()
    assert (pair.here == noise(1)).all()


def test_a_cancelled_reader_loses_no_notification(pair):
    async def main():
        news = pair.far.notifications()
        reader = asyncio.ensure_future(news.get_async())
        await asyncio.sleep(0)
        pair.peer.notify("kept").wait()
        # Its answer comes after the notification is queued.
        pair.peer.probe()
        reader.cancel()
        await asyncio.wait([reader])
        assert (await news.get_async()).payload == b"kept"

    asyncio.run(main())


def test_several_tasks_may_wait_for_one_transfer(pair):
    async def main():
        receive = pair.listener.accept().recv(pair.far.alloc(3))
        tasks = [asyncio.create_task(receive) for _ in range(2)]
        await asyncio.sleep(0)
        assert await asyncio.gather(*tasks, pair.peer.send(pair.local, 0, 2)) == [2, 2, 2]

    asyncio.run(main())


def test_closed_loops_leave_no_descriptor(pair):
    def descriptors_after(loops):
        for _ in range(loops):
            asyncio.run(pair.peer.probe_async())
        gc.collect()
        return len(os.listdir("/proc/self/fd"))

    before = descriptors_after(1)
    assert descriptors_after(20) <= before + 1

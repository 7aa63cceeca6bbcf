import asyncio

import pytest

import towline


def test_each_request_gets_its_own_arrival_or_failure(pair):
    with pair.far.alloc(1).grant("write") as grant:
        stale = grant.descriptor
    with pytest.raises(towline.AccessError):
        pair.peer.write(pair.local, stale, lengths=1, notify="bad").wait()
    pair.peer.write(pair.local, pair.remote, notify="good")

    arrived = pair.far.arrival("good")
    assert (arrived.payload, arrived.peer_id) == (b"good", pair.near.id)
    assert (pair.there == pair.here).all()
    with pytest.raises(towline.AccessError):
        asyncio.run(pair.far.arrival_async("bad"))
    with pytest.raises(towline.TimedOutError):
        pair.far.arrival("never", timeout=0)


def test_only_the_awaited_peers_loss_ends_a_wait(pair):
    back = pair.listener.accept()

    async def main():
        waits = [asyncio.create_task(back.arrival_async(request)) for request in "12"]
        with towline.Engine() as stranger:
            await stranger.connect_async(pair.listener.address)
        assert isinstance(await pair.far.notifications().get_async(), towline.PeerLost)
        await pair.peer.notify("1")
        assert (await waits[0]).connection is back
        pair.near.close()
        with pytest.raises(towline.PeerError):
            await waits[1]

    asyncio.run(main())

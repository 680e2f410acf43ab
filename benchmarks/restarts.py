"""Whether anything piles up as loops are restarted."""

import asyncio
import itertools
import logging

from livekit.plugins.faults import Faults, run
from livekit.plugins.faults.audio import tone

from sessions import started


def many_restarts(times=3000):
    """The STT stream, the VAD and the audio input fail in turn."""
    from growth import WARM_UP, grown, shared  # which imports this module

    async def main():
        faults = Faults()
        providers, streams = shared(faults), []
        open_stream = providers["stt"].stream

        def remember(**options):
            streams[:] = [open_stream(**options)]
            return streams[0]

        async def fail():
            raise OSError

        providers["stt"].stream = remember
        points = itertools.cycle(["stt", "vad.frame", "audio_input.frame"])
        async with await started(faults, **providers) as session:

            async def restart():
                if (point := next(points)) == "stt":
                    streams[0]._task.cancel()  # it ends without an error
                else:
                    faults.call(point, fail, times=1)
                    session.input.audio._frames.put_nowait(tone(level=0))
                await asyncio.sleep(11)
                faults.recover()

            growth = await grown([session, *providers.values()], restart, times)
            assert faults.opened["stt"] + faults.opened["vad"] >= (WARM_UP + times) * 2 / 3
            return growth

    logging.disable()
    try:
        return run(main(), timeout=1e6)
    finally:
        logging.disable(logging.NOTSET)

"""The pool that `verify` picks for preempting, on the fake device with several page sizes and ranks."""

from dataclasses import replace
from types import SimpleNamespace

import pytest

from jaxinfer.engine.engine import Engine
from jaxinfer.engine.limits import Limits
from jaxinfer.engine.stats import Stats
from jaxinfer.verify.disturbances import _preempted
from jaxinfer.verify.subject import Trial
from jaxinfer.verify.traffic import NEW_TOKENS, Entry, make_traffic
from pallas_kernels.backend import SEGMENT
from tests.engine.test_scheduler import FakeDevice, plain_request


@pytest.mark.parametrize("page_size", [16, 64, 128])
@pytest.mark.parametrize("ranks", [1, 2, 3, 8])
def test_it_admits_every_request_and_preempts(ranks, page_size):
    roomy = Limits(16, 256, 512 * ranks, page_size, ranks=ranks, segment_pages=SEGMENT // page_size)

    def run(traffic, **tighter):
        limits, stats = replace(roomy, **tighter), Stats()
        requests = [plain_request(ids, NEW_TOKENS) for ids in traffic.prompts]
        engine = Engine(FakeDevice(limits), limits, stats)
        engine.add(requests)
        for _ in range(1000):
            engine.step()
        assert not engine.unfinished
        return Trial([[Entry("", token, []) for token in r.token_ids] for r in requests], stats, "")

    traffic = make_traffic(256, 400, 0)
    subject = SimpleNamespace(layout=SimpleNamespace(limits=roomy), run=run)
    row = _preempted(subject, traffic, run(traffic))
    assert row.occurred and row.difference is None

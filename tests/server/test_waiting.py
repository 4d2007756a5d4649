"""`timeout` ends a strategy's wait for nodes that do not come."""

import pytest
from flwr.server import strategy as legacy
from flwr.serverapp import strategy as message

import fedet
from fedet.server.superlink import SuperLinkFleet
from fedet.simulation.grid import LocalGrid
from fedet.simulation.jobs import run_job
from tests import fleet


class Shrinking(LocalGrid):
    online = 3

    def get_node_ids(self):
        return range(self.online)

    def push_messages(self, messages):
        ids = super().push_messages(messages)
        for key, sent in zip(ids, messages, strict=True):
            vars(sent.metadata)["_message_id"] = key  # As a SuperLink's grid does.
        return ids


@pytest.mark.parametrize("family", [legacy, message], ids=["legacy", "message"])
def test_a_strategy_does_not_wait_for_ever_for_nodes(family):
    app = fleet.app()
    grid = Shrinking(3, lambda jobs: (run_job(app, job) for job in jobs))
    server = fedet.server_app(fleet.program(), strategy=family.FedAvg(), timeout=0.5)
    coordinator = server.start(SuperLinkFleet(grid))
    record = coordinator.step()
    assert len(record.participants) + len(record.failures) == 3
    grid.online = 1
    with pytest.raises(fedet.FedetError, match=r"there are 1 after 0\.5 s"):
        coordinator.step()

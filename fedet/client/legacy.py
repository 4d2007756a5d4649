"""A `NumPyClient` as the `Client` of Flower's legacy API."""

import logging

from flwr.client import Client, NumPyClient
from flwr.common import (
    Code,
    EvaluateIns,
    EvaluateRes,
    FitIns,
    FitRes,
    GetParametersIns,
    GetParametersRes,
    GetPropertiesIns,
    GetPropertiesRes,
    Parameters,
    Status,
)

from fedet.errors import FedetError

_log = logging.getLogger("flwr")


class LegacyClient(Client):
    """Answers a round that is declined or fails with a status that is not OK.

    An exception would end the process of Flower's `start_client`.
    """

    def __init__(self, client: NumPyClient) -> None:
        self.numpy_client = client
        self._stock = NumPyClient.to_client(client)

    def get_properties(self, ins: GetPropertiesIns) -> GetPropertiesRes:
        return self._stock.get_properties(ins)

    def get_parameters(self, ins: GetParametersIns) -> GetParametersRes:
        return self._stock.get_parameters(ins)

    def fit(self, ins: FitIns) -> FitRes:
        try:
            return self._stock.fit(ins)
        except FedetError as error:
            _log.warning("%s", error)
            return FitRes(Status(Code.FIT_NOT_IMPLEMENTED, str(error)), Parameters([], ""), 0, {})

    def evaluate(self, ins: EvaluateIns) -> EvaluateRes:
        try:
            return self._stock.evaluate(ins)
        except FedetError as error:
            _log.warning("%s", error)
            return EvaluateRes(Status(Code.EVALUATE_NOT_IMPLEMENTED, str(error)), 0.0, 0, {})

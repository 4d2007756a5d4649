"""Two ways in which a client declines work that it was asked for."""

import logging
from typing import Any

import numpy as np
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

from fedet.data.source import Source
from fedet.device.readiness import StopCondition
from fedet.errors import DeclinedError, FedetError

_log = logging.getLogger("flwr")


class Interruptible(Source):
    """Test examples that are read only while the device agrees.

    A score over the first rows alone would mislead, so an evaluation is whole or declined.
    """

    def __init__(self, source: Source, watch: StopCondition) -> None:
        self._source, self._watch = source, watch

    def __len__(self) -> int:
        return len(self._source)

    def take(self, indices: np.ndarray) -> tuple[Any, Any]:
        if indices[0] and self._watch():
            raise DeclinedError(
                f"The device stopped after scoring {indices[0]} of {len(self)} examples: "
                f"{self._watch.reason}."
            )
        return self._source.take(indices)


class DecliningClient(Client):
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

"""A `NumPyClient` as the `Client` of Flower's legacy API."""

from collections.abc import Callable
from typing import Any

from flwr.app import Message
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

from fedet.client.node import Node
from fedet.errors import FedetError
from fedet.wire.flower import MessageTypeLegacy, recorddict_compat
from fedet.wire.messages import DETAILS, read_config


class LegacyClient(Client):
    """Answers a round that is declined or fails with a status that is not OK.

    An exception would end the process of Flower's `start_client`.
    """

    def __init__(self, client: NumPyClient, node: Callable[[], Node]) -> None:
        self.numpy_client, self._node = client, node
        self._stock = NumPyClient.to_client(client)

    def get_properties(self, ins: GetPropertiesIns) -> GetPropertiesRes:
        return self._stock.get_properties(ins)

    def get_parameters(self, ins: GetParametersIns) -> GetParametersRes:
        return self._stock.get_parameters(ins)

    def fit(self, ins: FitIns) -> FitRes:
        try:
            return self._stock.fit(ins)
        except Exception as error:
            text, metrics = self._refusal(error)
            return FitRes(Status(Code.FIT_NOT_IMPLEMENTED, text), Parameters([], ""), 0, metrics)

    def evaluate(self, ins: EvaluateIns) -> EvaluateRes:
        try:
            return self._stock.evaluate(ins)
        except Exception as error:
            text, metrics = self._refusal(error)
            return EvaluateRes(Status(Code.EVALUATE_NOT_IMPLEMENTED, text), 0.0, 0, metrics)

    def _refusal(self, error: Exception) -> tuple[str, dict[str, Any]]:
        gate = self._node().gate
        if gate.is_simulated and not isinstance(error, FedetError):
            raise error
        text, code = gate.refusal(error)
        return text, {DETAILS: code}


def answer_query(own: NumPyClient, message: Message) -> Message:
    client, config = own.to_client(), read_config(message.content)
    if message.metadata.message_type == MessageTypeLegacy.GET_PARAMETERS:
        parameters = client.get_parameters(GetParametersIns(config))
        content = recorddict_compat.getparametersres_to_recorddict(parameters, keep_input=False)
    else:
        properties = client.get_properties(GetPropertiesIns(config))
        content = recorddict_compat.getpropertiesres_to_recorddict(properties)
    return Message(content, reply_to=message)

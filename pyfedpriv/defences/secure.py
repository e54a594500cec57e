"""Secure aggregation, as a client sees it. `mpc/` computes the mean."""

from typing import TYPE_CHECKING

from .step import Encoding, Step

if TYPE_CHECKING:
    from .payload import Payload


class SecureAggregation(Step):
    name, stage, secure = "secure", 3, True

    def described(self) -> str:
        return "let the servers open only the mean of all clients"

    def encoded(self, encoding: Encoding, payload: "Payload") -> Encoding:
        return encoding._replace(share_bytes=48)  # Two shares of 8 bytes to each of three servers.

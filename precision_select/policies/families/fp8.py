"""The model of `f8_f32`."""

from .gemms import GuardedModel


class Fp8Model(GuardedModel):
    def pieces(self, first: int | None, needs_fp32_inputs: bool) -> list[int | None]:
        """Its error is all in the inputs, so cutting K gains nothing."""
        return [None]

    def is_offered(self, fastest: bool) -> bool:
        return fastest

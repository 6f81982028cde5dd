"""A provider's inventory of one resource class."""

from shardsched.model.input_struct import InputStruct


class Resource(InputStruct, frozen=True):
    """A host's inventory of one resource class. The fields are those of Placement."""

    total: int
    reserved: int = 0
    allocation_ratio: float = 1.0
    min_unit: int = 1
    max_unit: int | None = None
    step_size: int = 1

    @property
    def capacity(self) -> int:
        exact = (self.total - self.reserved) * self.allocation_ratio
        # Round before truncating, because 100 x 1.15 is 114.99999999999999 in floating point. Rounding is slow, so a
        # whole number skips it.
        return whole if (whole := int(exact)) == exact else int(round(exact, 6))

    @property
    def max_amount(self) -> int:
        """The largest amount that one instance may take."""
        return self.total if self.max_unit is None else self.max_unit

    def allows(self, amount: int) -> bool:
        """Return whether the unit limits allow one instance to take this amount, ignoring current usage."""
        return self.min_unit <= amount <= self.max_amount and amount % self.step_size == 0

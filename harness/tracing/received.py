"""Accounting for the non-finite results of a collective."""

from collections.abc import Iterable

from torch import Tensor

from ..instrument.norms import non_finite
from .births import Cause, Moment, describe_birth
from .elements import positions_of
from .lineage import Hop, Lineage, Trail, merged


def lineage_received(result: Tensor, moment: Moment, sent: Iterable[Trail]) -> Lineage:
    """Its bad values may be another rank's, or those that this one has `sent`."""
    birth = describe_birth(
        moment, Cause.RECEIVED, result, positions_of(non_finite(result), result)[:1]
    )
    hop = Hop(moment.site, moment.phase)
    return merged([*(trail.coarse().through(hop) for trail in sent), Trail(birth)])

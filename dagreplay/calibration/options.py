"""The options of a calibration."""

import attrs

from graphcore.declaring import declared
from graphcore.errors import require_amount


@attrs.frozen(kw_only=True)
class MeasureOptions:
    """How a server is measured, where no run is given."""

    budget_s: float = declared("The most seconds of load to put on the server.", 150, check=require_amount)

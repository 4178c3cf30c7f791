import pytest

from tools.validation.configuration import Setup
from tools.validation.heater import TARGETS, compare_heater
from tools.validation.targets import list_missed_targets


@pytest.mark.parametrize("hour_count", [24, pytest.param(7 * 24, marks=pytest.mark.soak)])
def test_serial_template_rejects_hourly_loads_with_no_trip_or_burst(hour_count):
    assert list_missed_targets(TARGETS, compare_heater(hour_count, 0, [Setup("template")])) == []

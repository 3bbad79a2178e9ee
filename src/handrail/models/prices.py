"""What a model's tokens cost. A dollar per million tokens is a micro-dollar per token."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from decimal import Decimal
from functools import lru_cache
from math import ceil, inf
from time import time
from typing import Any

lazy from genai_prices.data_snapshot import get_snapshot
lazy from genai_prices.types import ClauseEquals, ModelInfo, ModelPrice

from handrail.errors import invalid_config

_HOUR = 3600


@dataclass(frozen=True)
class Prices:
    """Dollars per million tokens. Cached input costs as much as other input unless `cached_input` says otherwise."""

    input: float
    output: float
    cached_input: float | None = None

    def __post_init__(self) -> None:
        for rate in (self.input, self.output, self.cached_input or 0):
            if not isinstance(rate, int | float | Decimal) or not 0 <= rate < inf:
                raise invalid_config(f"Prices takes dollars per million tokens, zero or more, not {rate!r}")


class Tariff:
    """One model's entry in genai-prices, or an entry made from the application's own `Prices`."""

    def __init__(self, entry: ModelInfo) -> None:
        self._entry = entry
        self.context_window = entry.context_window
        self._highest_rates = lru_cache(maxsize=8)(self._find_highest_rates)

    @classmethod
    def given(cls, prices: Prices) -> Tariff:
        rates = {"input_mtok": prices.input, "output_mtok": prices.output, "cache_read_mtok": prices.cached_input}
        exact = {key: Decimal(str(rate)) for key, rate in rates.items() if rate is not None}
        return cls(ModelInfo("given", ClauseEquals("given"), prices=ModelPrice(**exact)))

    @classmethod
    def listed(cls, model: str, *, provider: str | None = None, url: str | None = None) -> Tariff | None:
        try:
            return cls(get_snapshot().find_provider_model(model, None, provider, url)[1])
        except LookupError:
            return None

    def cost(self, usage: Any, served_as: Mapping[str, Any]) -> int | None:
        """Micro-dollars, rounded up. `served_as` holds what selects a price, such as the service tier."""
        try:
            price = self._entry.get_prices(datetime.now(UTC), served_as).calc_price(usage)
        except ValueError:  # The provider's counts contradict each other.
            return None
        return ceil(price["total_price"] * 1_000_000)

    def most(self, input_tokens: int, output_tokens: int, *, any_tier: bool) -> int:
        """The cost if every token is billed at the dearest rate that it could be, such as a write to the cache."""
        per_input, per_output, per_request = self._highest_rates(int(time()) // _HOUR, any_tier)
        return ceil(input_tokens * per_input + output_tokens * per_output + per_request)

    def _find_highest_rates(self, hour: int, any_tier: bool) -> tuple[Decimal, Decimal, Decimal]:
        # Some prices change with the date or the time of day, and a call may end in the next hour.
        tables = [self._entry.get_prices(datetime.fromtimestamp((hour + ahead) * _HOUR, UTC)) for ahead in (0, 1, 2)]
        if any_tier:
            tables += [variant.prices for variant in self._entry.price_variants or ()]
        rates = [(key, _dearest(rate)) for table in tables for key, rate in vars(table).items() if rate is not None]
        per_token = [("output" in key, rate) for key, rate in rates if key.endswith("_mtok")]
        free = Decimal(0)
        return (
            max((rate for is_output, rate in per_token if not is_output), default=free),
            max((rate for is_output, rate in per_token if is_output), default=free),
            max((rate * 1000 for key, rate in rates if key == "requests_kcount"), default=free),
        )


def _dearest(rate: Any) -> Decimal:
    return rate if isinstance(rate, Decimal) else Decimal(max(rate.base, *(tier.price for tier in rate.tiers)))

"""These functions give the same bits on every machine, which libm's and torch's don't. They are slow, so use few."""

import decimal
from decimal import Decimal

# The fields that are left out would come from the application's default context.
_CONTEXT = decimal.Context(prec=20, rounding=decimal.ROUND_HALF_EVEN, Emin=-9999, Emax=9999, clamp=0, traps=[])


def _decimal(x: float) -> Decimal:
    return _CONTEXT.create_decimal_from_float(x)


def exp(x: float) -> float:
    return float(_CONTEXT.exp(_decimal(x)))


def log(x: float) -> float:
    return float(_CONTEXT.ln(_decimal(x)))


def power(base: float, exponent: float) -> float:
    return float(_CONTEXT.power(_decimal(base), _decimal(exponent)))

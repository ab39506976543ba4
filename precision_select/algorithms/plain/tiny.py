"""Long batches of tiny float32 matrices, on each of which cuBLAS would spend a whole block of threads."""

import math

from ...device.launches import THREADS, Extent, Launch, launch, merged
from ...device.plans import Plan, PlanBuilder
from ...device.views import View, ceil_div
from ...dtypes import F32
from ..passes.staging import add_finish, without_hazards
from ..product import Product


def is_tiny_batch(batch: int, m: int, n: int, k: int) -> bool:
    return batch >= 1024 and max(m, n, k) <= 16


def tiny_plan(product: Product) -> Plan | None:
    """None for any other product."""
    (*batch, m, n), a, b = product.out.shape, product.a, product.b
    is_plain = a.dtype == b.dtype == F32 and not (b.is_packed or a.folding or b.folding)
    if not (is_plain and is_tiny_batch(math.prod(batch), m, n, a.columns)):
        return None
    plan = PlanBuilder()
    product = without_hazards(plan, product, "c", "bias", "a", "b")
    direct = product.out.dtype == F32 and not (product.has_alpha or product.has_addends)
    sums = product.out if direct else plan.reserve(F32, product.out.shape)
    plan.steps.append(tiny_products(product.a, product.b, sums))
    if not direct:
        add_finish(plan, product, sums)
    return plan.build()


def tiny_products(a: View, b: View, out: View) -> Launch:
    views, batch = merged(A=a, B=b, OUT=out)
    shape = (*batch, out.rows * out.columns, 1)
    return launch(
        "tiny_products",
        grid=Extent(ceil_div(math.prod(shape), THREADS)),
        shape=shape,
        views=views,
        settings={"n": out.columns, "k": a.columns},
        macros={},
    )

"""The cuBLAS drivers, in the order that `backend="auto"` tries them."""

from . import cublas, cublaslt

DRIVERS = {driver.name: driver for driver in (cublaslt.DRIVER, cublas.DRIVER)}

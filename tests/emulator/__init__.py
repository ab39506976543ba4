"""A stand-in for a GPU, so that machines without one test the whole device path.

Our real kernels are compiled with g++ and run thread by thread. cuBLAS is replaced by an interpreter of its
column-major arguments, and CuPy by arrays over host memory. It says nothing about speed or tensor-core rounding.
"""

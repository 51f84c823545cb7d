"""The kernels' sources, for the wrappers of the same names in the folder above.

They compute in float32, with int64 offsets. Sizes that a model fixes are constants, and those that vary with the batch
are not specialised on. Loops with run-time bounds use `while`, as the interpreter's `range` fails with NumPy 2.4.
"""

"""CPU kernels for Helium, the vector extension of the Cortex-M55 and M85. Each is bit-exact with its TE definition.

To add one, write its template in deploy/templates/helium, and a function that `register_kernel` maps to its operators.
"""

from tvm_npu.helium import kernels, products  # noqa: F401 (they register their kernels)
from tvm_npu.helium.registry import HeliumKernel, select_helium_kernel

__all__ = ["HeliumKernel", "select_helium_kernel"]

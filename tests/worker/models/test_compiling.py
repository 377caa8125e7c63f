import numba
import pytest
from numba.extending import overload

from tokenloom_worker.models.compiling import noting_compilation


@pytest.mark.slow
def test_progress_says_so_only_while_a_kernel_compiles():
    def probe(): ...

    @overload(probe)
    def in_the_compiler():
        said.append(note())
        return lambda: None

    with noting_compilation() as note:
        said = [note()]
        numba.njit(lambda: probe())()
        said.append(note())

    assert said[0] == said[-1] == ""
    assert "compiling kernels" in said[1]

import numpy as np
from numpy.typing import NDArray

def replay(steps: NDArray[np.float64], verdicts: NDArray[np.float64], /) -> None: ...

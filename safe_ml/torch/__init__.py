"""PyTorch's whole namespace, with its fixes on."""

from safe_ml._swapped import become

become(__name__)
